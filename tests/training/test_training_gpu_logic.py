"""What can be checked of training on a GPU without one. test_cuda_training.py has the rest."""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import caffe_compat.pycaffe as caffe
from caffe_compat import CaffeCompatError
from caffe_compat.inference.raft import Raft
from caffe_compat.layers.convolution import Convolution
from caffe_compat.tf32 import without_tf32
from caffe_compat.training.graphs import IterationReplayer
from caffe_compat.training.iteration import arithmetic
from caffe_compat.training.solver import Solver

GPU = torch.device("cuda", 0)
OPERATIONS = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)


def precisions():
    return [each.fp32_precision for each in OPERATIONS]


@pytest.fixture(params=["ieee", "tf32"])
def chosen(request):
    before = precisions()
    for each in OPERATIONS:
        each.fp32_precision = request.param
    yield request.param
    for each, precision in zip(OPERATIONS, before, strict=True):
        each.fp32_precision = precision


def test_exact_training_has_no_tf32_whatever_the_process_chose(chosen):
    with arithmetic("exact", GPU):
        assert precisions() == ["ieee", "ieee"] and torch.backends.cudnn.deterministic
    with arithmetic("fast", GPU):
        assert precisions() == [chosen, chosen] and not torch.backends.cudnn.deterministic


def test_blocks_without_tf32_may_end_in_any_order():
    before, first, second = precisions(), ExitStack(), ExitStack()
    first.enter_context(without_tf32("cuda:0"))
    second.enter_context(without_tf32("cuda:1"))
    first.close()
    inside = precisions()
    second.close()
    assert inside == ["ieee", "ieee"] and precisions() == before != inside
    assert torch.backends.cudnn.allow_tf32  # torch raises here if the two kinds of flag disagree


def test_exact_raft_has_no_tf32(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "caffe_compat.inference.raft.import_extra", lambda *_: SimpleNamespace(raft_small=torch.nn.ReLU)
    )
    torch.save({}, tmp_path / "raft.pth")
    raft, inside = Raft("small", tmp_path / "raft.pth", "cpu"), []
    raft.device, raft.model = GPU, lambda first, second: inside.extend(precisions()) or [first[:, :2]]
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device: tensor)
    raft(*np.zeros((2, 16, 16, 3), np.uint8))
    assert inside == ["ieee", "ieee"]


@pytest.mark.parametrize("fails", [False, True])
def test_replayed_passes_have_their_own_seeds_and_a_failed_recording_costs_no_step(
    project, difference, monkeypatch, fails
):
    """As on a GPU, the stand-in records without computing, and a replay draws from the generator as it then is."""
    eager, replayed = (Solver(project("iter_size=3", middle=["drop"])) for _ in range(2))
    run_pass, pools, capturing = replayed.iteration.run_pass, [], []

    def deferred_if_capturing(batches, number):
        if not capturing:
            return run_pass(batches, number)
        if fails and number:
            raise RuntimeError("operation not permitted when stream is capturing")
        output = torch.zeros(3)
        capturing[0].replay = lambda: output.copy_(run_pass(batches, number))
        return output

    @contextmanager
    def record(graph, pool, stream, capture_error_mode):
        pools.append(pool)
        capturing.append(graph)
        graph.pool = lambda: (0, 1)
        try:
            yield
        finally:
            capturing.clear()

    replayed.iteration.run_pass = deferred_if_capturing
    for name in ("Stream", "synchronize", "set_sync_debug_mode", "current_stream", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *arguments: None)
    for name, stand_in in {"CUDAGraph": SimpleNamespace, "stream": nullcontext, "graph": record}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    replayed.replayer = IterationReplayer(replayed.iteration, replayed.device)
    for solver in (eager, replayed):
        solver.step(5)
    assert bool(replayed.replayer.recordings) != fails == replayed.replayer.gave_up
    assert pools == [None, (0, 1), None if fails else (0, 1)]
    assert difference(eager, replayed) == 0 and eager.journal.loss == replayed.journal.loss


@pytest.mark.parametrize("label", [3, 255, -1])
def test_a_bad_label_never_reaches_a_kernel(classifier, monkeypatch, label):
    monkeypatch.setattr("caffe_compat.layers.index_guard._is_on_gpu", lambda blob: True)
    monkeypatch.setattr(
        "caffe_compat.layers.index_guard.can_inspect", lambda blob: blob.numel() == 2
    )  # only the extremes
    solver = classifier("test_iter=1", "test_interval=100")
    solver.step(2)
    solver.inputs["label"][1] = label
    for action in (solver.step, solver.test, lambda: solver.net(solver.inputs)):
        with pytest.raises(CaffeCompatError, match=rf"net.prototxt.*label {label} is outside 0 to 2.*ignore_label"):
            action()
    solver.inputs["label"][1] = 0
    solver.step()


def fail_on_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize("allocate", [fail_on_gpu, lambda: torch.empty(1 << 60), lambda: np.empty(1 << 58)])
def test_running_out_of_memory_in_a_layer_keeps_its_advice(project, cli, monkeypatch, allocate):
    forward = Convolution.forward
    monkeypatch.setattr(
        Convolution, "forward", lambda layer, x: allocate() if torch.is_tensor(x) else forward(layer, x)
    )
    for command in (
        "train -solver solver.prototxt",
        "test -model net.prototxt --random-weights",
        "time -model net.prototxt",
    ):
        run = cli(*command.split())
        assert run.status == 1 and "out of memory; lower batch_size" in run.err
    with pytest.raises(CaffeCompatError, match="out of memory; use a smaller batch"):
        caffe.Net("net.prototxt", caffe.TRAIN).forward()
