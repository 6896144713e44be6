"""Runs one network in another library, in a process of its own. It needs nothing of caffe-compat.

    python peer.py LIBRARY INPUTS.npz OUTPUT.npy MODEL [WEIGHTS BLOB...]

Each line that it reads starts one run, and it answers with the seconds that the run took.
"""

import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np


def opencv(blobs, prototxt, weights, *outputs):
    import cv2

    net = cv2.dnn.readNetFromCaffe(prototxt, weights)

    def forward():
        for name, blob in blobs.items():
            net.setInput(blob, name if len(blobs) > 1 else "")
        return net.forward(outputs)[0]

    return forward


def openvino(blobs, path, **settings):
    # Otherwise importing it sends usage statistics.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({index: list(blob.shape) for index, blob in enumerate(blobs.values())})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(list(blobs.values()), share_inputs=True)[0]


def onnxruntime(blobs, path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))  # by default it counts the host's cores
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = dict(zip((each.name for each in session.get_inputs()), blobs.values(), strict=True))
    return lambda: session.run(None, feeds)[0]


LIBRARIES = {each.__name__: each for each in (opencv, openvino, onnxruntime)}
LIBRARIES["openvino-fp32"] = partial(openvino, INFERENCE_PRECISION_HINT="f32")


def main(library, source, target, *model):
    forward = LIBRARIES[library](dict(np.load(source)), *model)
    np.save(f"{target}.part.npy", forward())
    Path(f"{target}.part.npy").rename(target)
    for _ in sys.stdin:
        start = time.perf_counter()
        forward()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
