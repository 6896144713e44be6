"""Runs one network in another library, in a process of its own. It needs nothing of caffe-compat.

    python peer.py LIBRARY INPUT.npy OUTPUT.npy MODEL [WEIGHTS BLOB]

Each line that it reads starts one run, and it answers with the seconds that the run took.
"""

import os
import sys
import time

import numpy as np


def opencv(blob, prototxt, weights, output):
    import cv2

    net = cv2.dnn.readNetFromCaffe(prototxt, weights)

    def forward():
        net.setInput(blob)
        return net.forward(output)

    return forward


def openvino(blob, path):
    # Otherwise importing it sends usage statistics.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(list(blob.shape))
    request = core.compile_model(model, "CPU").create_infer_request()
    return lambda: request.infer([blob])[0]


def onnxruntime(blob, path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))  # by default it counts the host's cores
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {session.get_inputs()[0].name: blob})[0]


def main(library, source, target, *model):
    forward = {each.__name__: each for each in (opencv, openvino, onnxruntime)}[library](np.load(source), *model)
    np.save(target, forward())
    for _ in sys.stdin:
        start = time.perf_counter()
        forward()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
