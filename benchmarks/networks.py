"""Thirteen networks at two sizes and two batch sizes, beside the same networks in OpenCV, ONNX Runtime and OpenVINO."""

import math
import statistics
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.limit import multiply_adds_a_second
from benchmarks.peers import OPENCV, Peer, PeerFailed, peer
from benchmarks.public_networks import NETWORKS, Case, exported, photo_blobs
from benchmarks.timing import interpreter, milliseconds, race, table
from caffe_compat.backends.base import Engine
from caffe_compat.errors import CaffeCompatError
from caffe_compat.exporting import export_prototxt
from caffe_compat.inference.engine import open_engine
from caffe_compat.inference.network import calibration
from caffe_compat.models import ModelSource

RUNTIME, FP32, BF16 = "ONNX Runtime", "OpenVINO fp32", "OpenVINO bf16"
LIBRARIES = {OPENCV: "opencv", RUNTIME: "onnxruntime", FP32: "openvino-fp32", BF16: "openvino"}
# A turn has as many calls as `exact` takes for so many seconds.
_TURN = 0.05


@dataclass
class Timing:
    network: str
    size: tuple[int, int]
    batch: int
    multiply_adds: int
    seconds: dict[str, float]
    # Each runner's distance from OpenVINO's fp32 result, as a share of that result's length.
    errors: dict[str, float]

    @property
    def label(self) -> list[object]:
        return [self.network, f"{self.size[0]}x{self.size[1]}", self.batch]

    @property
    def best_peer(self) -> str:
        return min(self.seconds.keys() & {OPENCV, RUNTIME, FP32}, key=self.seconds.get)

    @property
    def exact_ratio(self) -> float:
        return self.seconds[self.best_peer] / self.seconds["exact"]

    @property
    def fast_ratio(self) -> float:
        """Against fp32 where bf16 fails."""
        return self.seconds.get(BF16, self.seconds[FP32]) / self.seconds["fast"]


def timings(peers: Sequence[str], precisions: Sequence[str], batches: Sequence[int], smoke: bool) -> Iterator[Timing]:
    interpreter("PEERS_PYTHON")
    for name in ["SqueezeNet 1.1"] if smoke else NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            network, files = NETWORKS[name], Path(folder)
            source = network.source(files)
            for case in [network.small] if smoke else [network.small, network.large]:
                multiply_adds = exported(source, case, files / "model.onnx")
                models = dict.fromkeys(peers, (files / "model.onnx",))
                if models.pop(OPENCV, None):
                    with suppress(CaffeCompatError):  # not every network has a plain BVLC form
                        models[OPENCV] = _for_opencv(source, case, files)
                engines = {
                    each: open_engine(source, case.outputs, "cpu", each, calibration(source)) for each in precisions
                }
                for batch in batches[: 1 if smoke else None]:
                    blobs = photo_blobs(source, engines["exact"].signature, case.size, batch)
                    measured = _race(engines, models, blobs, rounds=1 if smoke else 3 if batch == 1 else 2)
                    yield Timing(name, case.size, batch, batch * multiply_adds, *measured)


def _for_opencv(source: ModelSource, case: Case, folder: Path) -> tuple[object, ...]:
    """OpenCV gets the plain BVLC form of a built-in network, and a public one as it is."""
    if not source.built_in:
        return source.path, source.weights, *case.outputs
    export_prototxt(source, folder / "plain.prototxt", "test", (), list(case.outputs))
    return folder / "plain.prototxt", source.weights, *case.outputs


def _race(
    engines: Mapping[str, Engine], models: Mapping[str, tuple[object, ...]], blobs: dict[str, np.ndarray], rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    runners = {name: partial(engine, blobs) for name, engine in engines.items()}
    results = {name: next(iter(runner().values())) for name, runner in runners.items()}
    with ExitStack() as stack:
        for name, model in models.items():
            runner: Peer = stack.enter_context(peer(LIBRARIES[name], blobs, *model))
            try:
                runner.wait()
            except PeerFailed:
                if name not in (OPENCV, BF16):  # one lacks some forks' layers, and the other rounds pooling indices
                    raise
            else:
                runners[name], results[name] = runner, runner.result()
        once = race({"": runners["exact"]}, rounds=1, warm_up=0, pause=0)[""]
        seconds = race(runners, rounds, warm_up=0, calls=math.ceil(_TURN / once), pause=0.05)
    truth = results[FP32].ravel()
    alike = {name: found.ravel() for name, found in results.items() if found.size == truth.size}
    return seconds, {name: np.linalg.norm(found - truth) / np.linalg.norm(truth) for name, found in alike.items()}


def summary(title: str, ratios: Sequence[float]) -> None:
    print(f"\n{title}: {min(ratios):.2f}x at worst, {statistics.geometric_mean(ratios):.2f}x in the geometric mean.")


def run(smoke: bool) -> None:
    found, limit = [], multiply_adds_a_second()

    def rows() -> Iterator[list[object]]:
        for each in timings(list(LIBRARIES), ("exact", "fast"), (1, 16), smoke):
            found.append(each)
            times = (milliseconds(each.seconds[name]) if name in each.seconds else "" for name in runners)
            errors = (f"{each.errors[name]:.0e}" if name in each.errors else "" for name in ("exact", "fast", BF16))
            share = each.multiply_adds / each.seconds["exact"] / limit
            yield [*each.label, *times, f"{each.exact_ratio:.2f}x", f"{each.fast_ratio:.2f}x", f"{share:.0%}", *errors]

    runners = [*LIBRARIES, "exact", "fast"]
    ratios = ["exact against the best fp32 peer", f"fast against {BF16}", "exact's share of the limit"]
    errors = [f"Error of {name}" for name in ("exact", "fast", BF16)]
    title = f"Milliseconds a batch. The limit is {limit / 1e9:.0f} billion multiply-adds a second in fp32"
    table(title, ["Network", "Size", "Batch", *runners, *ratios, *errors], rows())
    summary(ratios[0], [each.exact_ratio for each in found])
    summary(ratios[1], [each.fast_ratio for each in found])
    summary("fast against exact", [each.seconds["exact"] / each.seconds["fast"] for each in found])
