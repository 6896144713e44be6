"""The same networks through `Detector` or `Predictor`, `dnn` and pycaffe, at their small size, beside OpenVINO."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import caffe_compat
import caffe_compat.pycaffe as caffe
from benchmarks.networks import FP32, LIBRARIES
from benchmarks.peers import peer, scene
from benchmarks.public_networks import NETWORKS, Case, Network, exported, photo_blobs
from benchmarks.timing import interpreter, milliseconds, race, table
from caffe_compat.inference.engine import open_engine
from caffe_compat.models import ModelSource
from caffe_compat.pycaffe.shortcut import LEAST_PASSES

PICTURES = "Detector or Predictor"
WAYS = ("open_engine", PICTURES, "dnn", "pycaffe")


def _through_dnn(source: ModelSource, case: Case, blobs: dict[str, np.ndarray]) -> Callable[[], object]:
    net = caffe_compat.dnn.readNetFromCaffe(source.path, source.weights, device="cpu")

    def forward() -> object:
        for name, blob in blobs.items():
            net.setInput(blob, name)
        return net.forward(case.outputs)

    return forward


def _through_pycaffe(source: ModelSource, blobs: dict[str, np.ndarray]) -> Callable[[], object]:
    net = caffe.Net(str(source.path), str(source.weights), caffe.TEST)
    for name, blob in blobs.items():
        net.blobs[name].reshape(*blob.shape)
    return partial(net.forward, **blobs)


def _row(network: Network, folder: Path, rounds: int) -> Iterator[str]:
    source, case = network.source(folder), network.small
    exported(source, case, folder / "model.onnx")
    engine = open_engine(source, case.outputs, "cpu")
    blobs = photo_blobs(source, engine.signature, case.size, 1)
    runners = {
        "open_engine": partial(engine, blobs),
        "dnn": _through_dnn(source, case, blobs),
        "pycaffe": _through_pycaffe(source, blobs),
    }
    if network.interface:
        runners[PICTURES] = partial(
            getattr(caffe_compat, network.interface)(source, device="cpu"), scene(*case.size, 0)
        )
    with peer(LIBRARIES[FP32], blobs, folder / "model.onnx") as theirs:
        seconds = race({FP32: theirs, **runners}, rounds, warm_up=LEAST_PASSES + 2, calls=5, pause=0.05)
    yield milliseconds(seconds[FP32])
    yield from (f"{seconds[FP32] / seconds[way]:.2f}x" if way in seconds else "" for way in WAYS)


def run(smoke: bool) -> None:
    interpreter("PEERS_PYTHON")

    def rows() -> Iterator[list[str]]:
        for name in ["SqueezeNet 1.1"] if smoke else NETWORKS:
            with tempfile.TemporaryDirectory() as folder:
                yield [name, *_row(NETWORKS[name], Path(folder), 1 if smoke else 3)]

    table("One picture, exact", ["Network", f"{FP32}, ms", *WAYS], rows())
