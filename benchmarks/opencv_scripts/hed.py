"""Edges with HED, at the picture's own size, with a custom layer that centres the crops."""

import cv2
import frames


class CropLayer:
    def __init__(self, params, blobs):
        self.rows = self.columns = slice(None)

    def getMemoryShapes(self, inputs):
        (batch, channels, whole_height, whole_width), (_, _, height, width) = inputs
        top, left = (whole_height - height) // 2, (whole_width - width) // 2
        self.rows, self.columns = slice(top, top + height), slice(left, left + width)
        return [[batch, channels, height, width]]

    def forward(self, inputs):
        return [inputs[0][:, :, self.rows, self.columns]]


net = cv2.dnn.readNetFromCaffe(frames.prototxt, frames.weights)
cv2.dnn_registerLayer("Crop", CropLayer)


def edges(frame):
    net.setInput(cv2.dnn.blobFromImage(frame, 1.0, frame.shape[1::-1], (104.00699, 116.66877, 122.67892)))
    return net.forward()[0, 0]


frames.serve(edges)
