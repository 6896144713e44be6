"""Class scores for the middle of the picture, as the age and gender networks give them for a face."""

import cv2
import frames

net = cv2.dnn.readNet(frames.weights, frames.prototxt)


def scores(frame):
    height, width = frame.shape[:2]
    face = frame[height // 8 : -height // 8, width // 4 : -width // 4]
    net.setInput(cv2.dnn.blobFromImage(face, 1.0, (227, 227), (78.4, 87.8, 114.9), swapRB=False))
    return net.forward()[0]


frames.serve(scores)
