"""Boxes from an SSD at 300x300, as a table of image, class, score and corners in pixels."""

import cv2
import frames

net = cv2.dnn.readNetFromCaffe(frames.prototxt, frames.weights)
net.setPreferableBackend(cv2.dnn.DNN_BACKEND_OPENCV)
net.setPreferableTarget(cv2.dnn.DNN_TARGET_CPU)


def boxes(frame):
    height, width = frame.shape[:2]
    net.setInput(cv2.dnn.blobFromImage(cv2.resize(frame, (300, 300)), 1.0, (300, 300), (104, 177, 123)))
    return net.forward()[0, 0] * [1, 1, 1, width, height, width, height]


frames.serve(boxes)
