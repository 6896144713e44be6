"""The solver against runs recorded from real Caffe."""

from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch

from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.training.settings import read_settings
from caffe_compat.training.snapshots import read_state
from caffe_compat.training.solver import Solver

CASES = sorted((Path(__file__).parents[1] / "golden/solver").iterdir())
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def open_case(case, device, *changes):
    recorded = np.load(case / "case.npz")
    settings = read_settings(case / "solver.prototxt", changes)
    solver = Solver(replace(settings, dialect=str(recorded["meta/dialect"]), device=device))
    solver.inputs = {key[3:]: torch.from_numpy(recorded[key]) for key in recorded if key.startswith("in/")}
    return solver, recorded


def assert_close(got, expected):
    assert got.shape == expected.shape
    assert np.abs(got - expected).max() <= 1e-4 * max(1, np.abs(expected).max())


def assert_weights(solver, recorded):
    blobs = weights_of(solver.net).blobs
    keys = [key for key in recorded if key.startswith(f"step{solver.iter}/")]
    assert keys
    for key in keys:
        layer, index = key.partition("/")[2].rsplit("/", 1)
        assert_close(blobs[layer][int(index)], recorded[key])


@each_device
@each_case
def test_steps_match_caffe(case, device, tmp_path):
    solver, recorded = open_case(
        case, device, "weights=weights.caffemodel", f"snapshot_prefix={tmp_path}/s", "snapshot=6"
    )
    losses = []
    for _ in range(12):
        solver.step()
        losses.append(solver.journal.loss)
        if solver.iter in (1, 2, 12):
            assert_weights(solver, recorded)
    assert_close(np.array(losses), recorded["loss"])
    ours, caffes = (read_state(path) for path in (tmp_path / "s_iter_6.solverstate", case / "snap_iter_6.solverstate"))
    assert (ours.iteration, ours.current_step) == (caffes.iteration, caffes.current_step)
    assert len(ours.history) == len(caffes.history)
    for got, expected, param in zip(ours.history, caffes.history, cycle(solver.net.params)):
        if param.lr_mult:  # Caffe gathers moments for frozen blobs too, and never uses them
            assert_close(got, expected)


@each_case
def test_caffes_snapshots_resume(case):
    solver, recorded = open_case(case, "cpu")
    solver.restore(case / "snap_iter_6.solverstate")
    solver.step(6)
    assert_weights(solver, recorded)
