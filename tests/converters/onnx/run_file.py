"""`run_file.py onnxruntime|opencv|openvino FILE.onnx OUTPUT,... JOB.npz...`.

It has a process of its own, as a runtime may crash. The file is loaded once.
Each job's inputs are replaced with its outputs.
"""

import sys

import numpy as np


def onnxruntime(path, outputs):
    from onnxruntime import InferenceSession

    session = InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(outputs, inputs)


def opencv(path, outputs):
    import cv2

    net = cv2.dnn.readNetFromONNX(path)

    def run(inputs):
        for name, blob in inputs.items():
            net.setInput(blob, name)
        return net.forward(outputs)

    return run


def openvino(path, outputs):
    sys.modules["openvino_telemetry"] = None  # otherwise importing OpenVINO sends usage statistics
    from openvino import Core

    model = Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: list(map(model(inputs).__getitem__, outputs))


if __name__ == "__main__":
    runtime, path, names, *jobs = sys.argv[1:]
    run = globals()[runtime](path, names.split(","))
    for job in jobs:
        np.savez(job, **dict(zip(names.split(","), run(dict(np.load(job))), strict=True)))
