"""Training on a GPU, where whole iterations are replayed as CUDA graphs."""

from dataclasses import replace

import pytest
import torch

from caffe_compat.layers import Layer
from caffe_compat.layers.registry import LAYER_TYPES
from caffe_compat.training.run import train
from caffe_compat.training.solver import Solver

pytestmark = pytest.mark.gpu

ADAMW = 'type: "AdamW" lr_policy: "cosine" warmup_iter: 3 clip_gradients: 5 graduated_dsn: true'


def trained(settings, device="cuda"):
    solver = Solver(replace(settings, device=device))
    solver.step(12)
    solver.close()
    return solver


@pytest.mark.parametrize(
    ("changes", "middle", "tolerance"),
    [
        (f"{ADAMW} workers: 2", ("norm", "drop"), 1e-5),
        ('lr_policy: "exp" gamma: 0.9 iter_size: 3', ("norm",), 1e-5),
        (f'{ADAMW} precision: "fast" workers: 2', ("norm", "drop"), 1e-2),
    ],
)
def test_replayed_equals_eager(project, difference, changes, middle, tolerance):
    replayed = trained(project(changes, "max_iter=12", middle=middle))
    eager = trained(project(changes, "max_iter=12", "cuda_graph=false", middle=middle))
    assert replayed.replayer.recordings
    assert eager.replayer is None
    assert replayed.journal.loss == pytest.approx(eager.journal.loss, rel=10 * tolerance)
    assert difference(replayed, eager) <= tolerance


def test_gpu_equals_cpu(project, difference):
    settings = project("iter_size=2", middle=["norm"])
    assert difference(trained(settings), trained(settings, "cpu")) <= 1e-4


def test_whole_run_resumes(project, difference):
    changes = f"{ADAMW} max_iter: 16 snapshot: 10 average_share: 0.5 statistics_iter: 3 test_iter: 2 test_interval: 4"
    whole = train(replace(project(changes, "workers=2", middle=["norm", "drop"]), device="cuda"))
    again = project(changes, "snapshot_prefix=again", middle=["norm", "drop"])
    assert difference(whole, train(replace(again, device="cuda"), "out/run_iter_10.solverstate")) <= 1e-5


def test_a_layer_that_waits_for_the_gpu_runs_eagerly(project, difference, monkeypatch):
    class Peek(Layer):
        __module__ = "caffe_compat.layers.peek"

        def top_shapes(self, *bottoms):
            return list(bottoms)

        def forward(self, x):
            return x / max(x.detach().abs().max().item(), 1)

    monkeypatch.setitem(LAYER_TYPES, "Peek", Peek)
    settings = project(middle=['layer { name: "peek" type: "Peek" bottom: "first" top: "first" }'])
    solver = trained(settings)
    assert solver.replayer.gave_up
    assert difference(solver, trained(settings, "cpu")) <= 1e-4
    torch.rand(1, device="cuda")  # the generator is not stuck in capture mode
