"""A plain OpenCV 4 script that saves all that it sees to the file that it is given. test_dnn.py writes its model."""

import sys
from pathlib import Path

import cv2
import numpy as np

rng, seen = np.random.default_rng(0), {}


def noise(*shape):
    return rng.normal(size=shape).astype(np.float32)


class Middle:
    def __init__(self, params, blobs):
        pass

    def getMemoryShapes(self, inputs):
        self.size = inputs[1][2:]
        return [[*inputs[0][:2], *self.size]]

    def forward(self, inputs):
        top, left = (np.array(inputs[0].shape[2:]) - self.size) // 2
        return [inputs[0][:, :, top : top + self.size[0], left : left + self.size[1]]]


net = cv2.dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
cv2.dnn_registerLayer("Crop", Middle)
seen["names"], seen["types"] = net.getLayerNames(), net.getLayerTypes()
seen["ids"] = [net.getLayerId(name) for name in ("_input", "features", "first", "step_1", "data")]
seen["ends"], seen["end names"] = net.getUnconnectedOutLayers(), net.getUnconnectedOutLayersNames()
seen["filters"], seen["bias"] = net.getLayer(1).blobs
net.getLayer(net.getLayerId("gain")).blobs = [noise(1, 4)]
net.getLayer(net.getLayerId("mixed")).blobs = [noise(2, 4, 1, 1)]

# This size comes first, because OpenCV keeps the prior boxes' steps from the first size that it sees.
net.setInput(rng.integers(0, 256, (2, 3, 11, 14), np.uint8), "data", 1 / 64, (104, 117, 123))
seen["other size"], seen["boxes"] = net.forward(), net.forward("boxes")
net.setInput(noise(1, 3, 8, 8))
seen["last"] = net.forward()
seen["before relu"], seen["after relu"], seen["shifted"] = net.forward(["features", "step", "step_1"])
net.setInput(noise(1, 3, 8, 8), mean=2)
seen["one mean"] = net.forward()
assert net.getPerfProfile()[0] > 0 and len(net.getPerfProfile()[1]) == len(seen["names"])
cv2.dnn_unregisterLayer("Crop")

text, weights = (np.frombuffer(Path(name).read_bytes(), np.uint8) for name in ("net.prototxt", "net.caffemodel"))
for way, net in {
    "buffers": cv2.dnn.readNetFromCaffe(text, weights),
    "readNet": cv2.dnn.readNet("net.prototxt", "net.caffemodel"),
    "readNet of buffers": cv2.dnn.readNet("caffe", weights, text),
}.items():
    net.getLayer(net.getLayerId("gain")).blobs = [np.ones((1, 4), np.float32)]
    net.getLayer(net.getLayerId("mixed")).blobs = [np.ones((2, 4, 1, 1), np.float32)]
    net.setInput(noise(1, 3, 8, 8))
    seen[way] = net.forward()
np.savez(sys.argv[1], **seen)
