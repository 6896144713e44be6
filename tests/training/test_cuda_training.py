"""Training on a GPU, where whole iterations are replayed as CUDA graphs."""

from dataclasses import replace

import pytest
import torch

import caffe_compat.pycaffe as caffe
from caffe_compat import CaffeCompatError
from caffe_compat.layers import Layer
from caffe_compat.layers.registry import LAYER_TYPES
from caffe_compat.pycaffe import process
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
        ('lr_policy: "exp" gamma: 0.9 iter_size: 3', ("norm", "drop"), 1e-5),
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


@pytest.mark.parametrize("graph", ["true", "false"])
def test_a_late_bad_label_is_an_error_and_the_gpu_lives_on(classifier, graph):
    solver = classifier(f"cuda_graph={graph}", device="cuda")
    solver.step(6)
    solver.inputs["label"][1] = 7
    with pytest.raises(CaffeCompatError, match="label 7 is outside 0 to 2"):
        solver.step(2)
    with pytest.raises(CaffeCompatError, match=r"'loss'.*label 7 is outside 0 to 2"):
        solver.net({name: blob.cuda() for name, blob in solver.inputs.items()})
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_pycaffes_forward_does_not_break_a_later_recording(project):
    with process.overridden("cuda", None):
        solver = caffe.get_solver("solver.prototxt")
        solver.net.forward()
        solver.step(8)
    assert solver._trainer.replayer.recordings


def test_training_after_the_newer_tf32_flag_was_set(project, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    assert trained(project()).iter == 12


def test_a_layer_that_waits_for_the_gpu_runs_eagerly(project, difference, monkeypatch):
    class Peek(Layer):
        built_in = True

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
