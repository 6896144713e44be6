"""What can be checked of the GPU path without a GPU. test_engine_gpu.py has the rest."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from caffe_compat.converters.onnx_metadata import Metadata
from caffe_compat.inference.engine import cuda_graphs
from caffe_compat.inference.engine.torch_engine import TorchEngine
from caffe_compat.inference.engine.torch_ops import TorchFunctions
from caffe_compat.rewrites.analysis import analyse
from caffe_compat.rewrites.graph import Program
from caffe_compat.rewrites.pipeline import optimised
from tests.engine.networks import RESIDUAL, SIDES, assert_same, built, layer_by_layer, noise

CPU = torch.device("cpu")


@pytest.mark.parametrize("text", [SIDES, RESIDUAL], ids=["sides", "residual"])
def test_padded_channels_and_fused_calls_keep_the_results(text, monkeypatch):
    """The stand-ins have the parameters that torch declares for cuDNN's fused operations."""
    weights = []

    def add_relu(self, weight, z, alpha, bias, stride, padding, dilation, groups):
        weights.append(weight)
        return (functional.conv2d(self, weight, bias, stride, padding, dilation, groups) + alpha * z).relu()

    declared = torch.ops.aten.cudnn_convolution_add_relu.default._schema.arguments
    assert tuple(each.name for each in declared) == add_relu.__code__.co_varnames
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda x, weight, *rest: add_relu(x, weight, 0, 0, *rest))
    net, functions, blob = built(text), TorchFunctions(CPU, torch.float32), noise(2, 3, 21, 30)
    functions.has_tensor_cores = True
    tops = Program(optimised(analyse(net, net.outputs).graph, portable=True), functions)({"data": torch.tensor(blob)})
    assert_same({name: top.numpy() for name, top in tops.items()}, layer_by_layer(net, {"data": blob}), 1e-5)
    assert len(weights) >= 4
    assert not any(size % 8 for weight in weights for size in weight.shape[:2])


def test_tf32_is_off_inside_a_run_and_as_before_after_it():
    analysis = analyse(built(SIDES), ["edges"])
    engine, owners = (
        TorchEngine(analysis.graph, Metadata(analysis.signature)),
        (torch.backends.cudnn.conv, torch.backends.cuda.matmul),
    )
    before, inside = [each.fp32_precision for each in owners], []
    engine.device, engine.program = "cuda:0", lambda blobs: inside.extend(each.fp32_precision for each in owners) or {}
    engine.run_tensors({})
    assert inside == ["ieee", "ieee"]
    assert [each.fp32_precision for each in owners] == before
    assert torch.backends.cudnn.allow_tf32


@pytest.fixture
def replayer(monkeypatch):
    """Doubles its input. As on a GPU, a replay reads and writes the very tensors that were recorded."""
    state = SimpleNamespace(graph=None, fails=False)

    def forward(inputs):
        x, y = inputs["x"], inputs["x"] * 2
        if state.graph:
            if state.fails:
                raise RuntimeError("operation not permitted when stream is capturing")
            state.graph.replay = lambda: torch.mul(x, 2, out=y)
        return {"y": y}

    @contextmanager
    def record(graph, pool, stream, capture_error_mode):
        state.graph = graph
        yield
        state.graph = None

    stand_ins = {
        "Stream": lambda device: SimpleNamespace(synchronize=lambda: None),
        "CUDAGraph": lambda: SimpleNamespace(pool=lambda: (0, 1)),
        "synchronize": lambda: None,
        "device": nullcontext,
        "stream": nullcontext,
        "graph": record,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda_graphs, "_pinned_like", lambda blobs: {name: blob.clone() for name, blob in blobs.items()})
    monkeypatch.setattr(cuda_graphs, "_MOST_RECORDINGS", 2)
    return cuda_graphs.Replayer(forward, CPU), state


def test_sizes_that_come_often_are_recorded(replayer):
    replayer, _ = replayer
    for batch in (1, 5, 16):
        inputs = [torch.tensor(noise(batch, 1, 2, 2, seed=seed)) for seed in range(5)]
        results = [replayer.run({"x": x.clone()}) for x in inputs]
        assert results[:2] == [None, None]
        assert all(torch.equal(result["y"], 2 * x) for result, x in zip(results[2:], inputs[2:], strict=True))
    assert [key[0][1][0] for key in replayer.recordings] == [5, 16]


def test_a_recording_that_fails_is_not_tried_again(replayer):
    replayer, state = replayer
    state.fails = True
    assert [replayer.run({"x": torch.ones(1)}) for _ in range(3)] == [None] * 3
    state.fails = False
    assert [replayer.run({"x": torch.ones(1)}) for _ in range(4)] == [None] * 4
