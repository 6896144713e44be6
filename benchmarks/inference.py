"""HED and our edge models beside OpenCV, eager PyTorch, and a plain export in ONNX Runtime and OpenVINO."""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

import caffe_compat
import caffe_compat.pycaffe as caffe
from benchmarks.eager import EagerHED
from benchmarks.peers import OPENCV, Peer, hed_blob, hed_in_opencv, peer, photo, stock_hed
from benchmarks.timing import interpreter, race, ratios
from caffe_compat.converters.onnx.session import quiet
from caffe_compat.converters.weights.formats import read_weights

EAGER, OPENVINO = "eager PyTorch", "OpenVINO, plain export, defaults"
# Each size with its rounds, and the calls in a runner's turn.
SIZES = {(64, 64): (5, 5), (321, 481): (7, 3), (1080, 1920): (2, 1)}


def run(smoke: bool) -> None:
    interpreter("PEERS_PYTHON")
    source = stock_hed()
    eager = EagerHED(read_weights(source.weights).blobs).eval()
    module = caffe_compat.load(source.path, source.weights)
    old_style = caffe.Net(str(source.path), str(source.weights), caffe.TEST)
    detectors = {
        f"{name}, Detector, {precision}": caffe_compat.Detector(model, device="cpu", precision=precision)
        for name, model in (("HED", source), ("edges", "edges"))
        for precision in ("exact", "fast")
    }
    large = {
        f"edges-large, Detector, {precision}": caffe_compat.Detector("edges-large", device="cpu", precision=precision)
        for precision in (() if smoke else ("exact", "fast"))
    }
    engines = {name: detector.network.engine.description for name, detector in (detectors | large).items()}

    def through_pycaffe(blob):
        old_style.blobs["data"].reshape(*blob.shape)
        return old_style.forward(data=blob)["sigmoid-fuse"]

    with tempfile.TemporaryDirectory() as folder:
        plain = _plain_export(eager, Path(folder, "plain.onnx"))
        for size, (rounds, calls) in ({(32, 48): (1, 1)} if smoke else SIZES).items():
            picture = photo(*size)
            blob = hed_blob(picture)
            with ExitStack() as stack:
                runners = {
                    OPENCV: stack.enter_context(hed_in_opencv(picture)),
                    EAGER: partial(_without_gradients, eager, blob),
                    "ONNX Runtime, plain export": stack.enter_context(peer("onnxruntime", blob, plain)),
                    OPENVINO: stack.enter_context(peer("openvino", blob, plain)),
                    "HED, load": partial(_without_gradients, lambda x: module(data=x)["sigmoid-fuse"], blob),
                    "HED, pycaffe": partial(through_pycaffe, blob),
                } | {name: partial(detector, picture) for name, detector in detectors.items()}
                if size[0] < 1080:
                    runners |= {name: partial(detector, picture) for name, detector in large.items()}
                maps = {name: _first_result(runner) for name, runner in runners.items()}
                seconds = race(runners, rounds, warm_up=0, calls=calls)
            truths = {name: maps[name.replace("fast", "exact") if name.startswith("edges") else EAGER] for name in maps}
            ratios(
                f"{size[0]}x{size[1]}",
                seconds,
                OPENCV,
                Against_OpenVINO={name: f"{seconds[OPENVINO] / taken:.2f}x" for name, taken in seconds.items()},
                Largest_error={name: f"{np.abs(found - truths[name]).max():.0e}" for name, found in maps.items()},
                Back_end=engines,
            )


def _without_gradients(network, blob):
    with torch.inference_mode():
        return network(torch.from_numpy(blob)).numpy()


def _first_result(runner) -> np.ndarray:
    found = runner()
    return (runner.result() if isinstance(runner, Peer) else found).squeeze().copy()


def _plain_export(module: torch.nn.Module, path: Path) -> Path:
    free = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    with quiet():
        example = (torch.zeros(1, 3, 64, 96),)
        torch.onnx.export(module, example, path, dynamo=True, dynamic_shapes=(free,), verbose=False)
    return path
