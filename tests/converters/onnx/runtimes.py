"""One export in ONNX Runtime, OpenCV 5 and OpenVINO."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np

from caffe_compat.converters.onnx.checking import run_net
from caffe_compat.converters.onnx.export import export_onnx
from caffe_compat.lowering import analyse
from tests.layers.small_nets import noises


def assert_same_in_every_runtime(net, folder, peers_python, cases=(), contrast=1):
    """Each runtime loads the file once, and must give the layers' results for each case: by default two sizes."""
    path, lowered = folder / "net.onnx", analyse(net, net.outputs)
    names = list(export_onnx(net, path).outputs)
    cases = cases or map(noises, lowered.free_axes.check_shapes())
    cases = [{name: contrast * np.asarray(blob) for name, blob in inputs.items()} for inputs in cases]
    expected = [run_net(net, inputs, net.outputs) for inputs in cases]
    pythons = {"onnxruntime": sys.executable, "openvino": peers_python}
    if int(cv2.__version__.split(".")[0]) >= 5:
        pythons["opencv"] = sys.executable
    for runtime, python in pythons.items():
        jobs = [folder / f"job{number}.npz" for number in range(len(cases))]
        for job, inputs in zip(jobs, cases, strict=True):
            np.savez(job, **inputs)
        command = [python, Path(__file__).with_name("run_file.py"), runtime, path, ",".join(names), *jobs]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, f"{runtime}: {done.stderr[-2000:]}"
        for job, results in zip(jobs, expected, strict=True):
            for name, result in zip(names, results, strict=True):
                found = np.load(job)[name]
                assert found.shape == result.shape, f"{runtime}: {name}"
                wrong = np.abs(found - result) > 1e-4 * np.abs(result).max(initial=1)
                # Rounding may decide a tie in an argmax or before an unpooling.
                assert wrong.mean() <= 0.01 * lowered.graph.is_discontinuous, f"{runtime}: {name}"
    path.unlink()  # it may be large
