"""A HED training step against real Caffe's, and how long the network waits for its data."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.timing import interpreter, race, ratios, shared, table
from caffe_compat.allocation import keep_between_iterations
from caffe_compat.net import Net
from caffe_compat.schema.messages import copied, pb
from caffe_compat.schema.text import net_text
from caffe_compat.training.settings import read_settings
from caffe_compat.training.solver import Solver

# BVLC Caffe lacks the HED fork's two layers. These do the same work or less.
STAND_INS = {"AutoCrop": "Crop", "WeightedSigmoidCrossEntropyLoss": "SigmoidCrossEntropyLoss"}
CAFFE_SOLVER = 'net: "net.prototxt" base_lr: 1e-8 lr_policy: "fixed" momentum: 0.9 weight_decay: 2e-4 solver_mode: CPU'
CAFFE_PROGRAM = """
import sys, caffe, numpy
solver = caffe.SGDSolver("solver.prototxt")
solver.net.copy_from(sys.argv[1])
for blob, values in numpy.load("batch.npz").items():
    solver.net.blobs[blob].data[...] = values
for line in sys.stdin:
    solver.step(1)
    print(flush=True)
"""


def hed_solver(precision: str, size: tuple[int, int], device: str = "cpu") -> Solver:
    """The built-in recipe with one picture a step, read from BSDS500 and augmented."""
    crop = f"data.augment_param={{ crop_height: {size[0]} crop_width: {size[1]} flip: true rotate: 180 }}"
    changes = ["iter_size: 1 base_lr: 1e-8 display: 0 test_interval: 0 snapshot: 0", f"precision={precision}", crop]
    settings = read_settings("hed", [*changes, f"weights={shared('hed/hed_standin.caffemodel')}"])
    return Solver(replace(settings, data=str(shared("data/BSDS500")), device=device))


def for_bvlc(net: Net) -> str:
    """The same network, with its batch as an input that costs Caffe no time to read."""
    shapes = [{"dim": shape} for shape in net.inputs.values()]
    layers = [pb.LayerParameter(name="input", type="Input", top=net.inputs, input_param={"shape": shapes})]
    for layer in (copied(step.layer.spec) for step in net.steps if step.bottoms):
        layer.type = STAND_INS.get(layer.type, layer.type)
        layers.append(layer)
    return net_text(pb.NetParameter(layer=layers))


@contextmanager
def real_caffe(solver: Solver) -> Iterator[Callable[[], None]]:
    """A runner for one step of a Caffe that stays alive between steps."""
    command = [interpreter("CAFFE_PYTHON"), "-c", CAFFE_PROGRAM, str(shared("hed/hed_standin.caffemodel").absolute())]
    with tempfile.TemporaryDirectory() as name, (log := Path(name) / "log").open("w") as errors:
        (Path(name) / "net.prototxt").write_text(for_bvlc(solver.net))
        (Path(name) / "solver.prototxt").write_text(CAFFE_SOLVER)
        batch = next(solver.feed)
        np.savez(Path(name) / "batch.npz", data=batch["data"], label=batch["label"] == 1)
        with subprocess.Popen(command, cwd=name, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as caffe:

            def step() -> None:
                assert caffe.stdin and caffe.stdout
                caffe.stdin.write(b"\n")
                caffe.stdin.flush()
                if not caffe.stdout.readline():
                    raise RuntimeError(f"Caffe failed:\n{log.read_text()[-2000:]}")

            yield step


def share_waiting(solver: Solver, steps: int) -> float:
    """The share of the time in which the solver waits for a batch."""
    read, waited = solver.feed.read, 0.0

    def timed_read():
        nonlocal waited
        start = time.perf_counter()
        batch = read()
        waited += time.perf_counter() - start
        return batch

    solver.feed.read = timed_read
    start = time.perf_counter()
    solver.step(steps)
    return waited / (time.perf_counter() - start)


def run(smoke: bool) -> None:
    size, rounds = ((24, 32), 1) if smoke else ((321, 481), 7)
    keep_between_iterations()
    with ExitStack() as stack:
        ours = {name: stack.enter_context(closing(hed_solver(name, size))) for name in ("exact", "fast")}
        caffe = stack.enter_context(real_caffe(ours["exact"]))
        runners = {"Caffe": caffe} | {f"caffe-compat, {name}": solver.step for name, solver in ours.items()}
        title = f"HED training on the CPU: forward, backward and update for one {size[0]}x{size[1]} picture"
        ratios(title, race(runners, rounds, warm_up=1 if smoke else 2), "Caffe")
        waits = [(name, f"{share_waiting(solver, rounds):.1%}") for name, solver in ours.items()]
        table("Time spent waiting for the data layer", ("Precision", "Share"), waits)
        for solver in ours.values():
            solver.close()  # its workers were forked with the pipe to Caffe, and would hold it open
