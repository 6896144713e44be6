"""What can be checked of the GPU path without a GPU. test_engine_gpu.py has the rest."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from caffe_compat.backends import cuda_graphs
from caffe_compat.backends.tensor_cores import TensorCoreConvolution
from caffe_compat.backends.torch_engine import TorchEngine
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.graph import ops
from caffe_compat.graph.passes import optimised
from caffe_compat.lowering import analyse
from tests.networks import RESIDUAL, SIDES, assert_same, built, data, layer, layer_by_layer, noise, pool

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
    net, blobs = built(text), {"data": noise(2, 3, 21, 30)}
    lowered = analyse(net, net.outputs)
    engine = TorchEngine(optimised(lowered.graph, portable=True), Metadata(lowered.signature, numbers="fp16"))
    assert_same(engine(blobs), layer_by_layer(net, blobs), 3e-3)
    assert len(weights) >= 4
    assert not any(size % 8 for weight in weights for size in weight.shape[:2])


@pytest.mark.parametrize(("message", "goes_on"), [("unable to find an engine", True), ("illegal access", False)])
def test_only_a_missing_fused_kernel_is_worked_around(monkeypatch, message, goes_on):
    def fail(*arguments):
        raise RuntimeError(message)

    monkeypatch.setattr(torch, "cudnn_convolution_relu", fail)
    convolve = TensorCoreConvolution(ops.Conv(torch.ones(8, 8, 1, 1), torch.full((8,), -1.0), relu=True))
    with nullcontext() if goes_on else pytest.raises(RuntimeError, match=message):
        assert convolve(torch.tensor([0.0, 1]).expand(1, 8, 1, 2)).flatten().tolist() == [0, 7] * 8


AVERAGING = (
    data(1, 4, 9, 9) + pool("a", "data", 3, 1, "pool: AVE pad: 1") + pool("b", "a", 3, 2, "pool: AVE pad: 1")
    + layer("LRN", "c", "b", settings="lrn_param { norm_region: WITHIN_CHANNEL }") + layer("LRN", "y", "c")
)  # fmt: skip


def test_no_gradient_goes_through_torchs_padded_average(monkeypatch):
    """On a channels-last CUDA blob it is wrong before torch 2.14."""
    pads, average = [], functional.avg_pool2d
    monkeypatch.setattr(functional, "avg_pool2d", lambda *given: pads.append(given[3]) or average(*given))
    built(AVERAGING)(data=torch.ones(1, 4, 9, 9, requires_grad=True))
    assert pads == [(0, 0)] * 4


@pytest.mark.gpu
def test_the_gradient_of_padded_averages_on_a_gpu():
    def gradient(device):
        x = torch.tensor(noise(2, 4, 9, 9)).to(device, memory_format=torch.channels_last).requires_grad_()
        built(AVERAGING).to(device).run({"data": x})["y"].square().sum().backward()
        return {"data": x.grad.cpu().numpy()}

    assert_same(gradient("cuda"), gradient("cpu"))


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
    state = SimpleNamespace(graph=None, fails=False, pools=[], streams=[])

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
        state.pools.append(pool)
        try:
            yield
        finally:
            state.graph = None

    stand_ins = {
        "Stream": lambda device: SimpleNamespace(synchronize=lambda: None),
        "CUDAGraph": lambda: SimpleNamespace(pool=lambda: (0, 1)),
        "synchronize": lambda: None,
        "current_stream": lambda device: "outer",
        "set_stream": state.streams.append,
        "device": nullcontext,
        "stream": nullcontext,
        "graph": record,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda_graphs, "_pinned_like", lambda blobs: {name: blob.clone() for name, blob in blobs.items()})
    monkeypatch.setattr(cuda_graphs, "_MOST_RECORDINGS", 2)
    return cuda_graphs.ForwardReplayer(forward, CPU), state


def test_sizes_that_come_often_are_recorded(replayer):
    replayer, state = replayer
    for batch in (1, 5, 16):
        inputs = [torch.tensor(noise(batch, 1, 2, 2, seed=seed)) for seed in range(5)]
        results = [replayer.run({"x": x.clone()}) for x in inputs]
        assert results[:2] == [None, None]
        assert all(torch.equal(result["y"], 2 * x) for result, x in zip(results[2:], inputs[2:], strict=True))
    assert [key[0][1][0] for key in replayer.recordings] == [5, 16]
    assert state.pools == [None, (0, 1), (0, 1)]


def test_a_recording_that_fails_is_not_tried_again(replayer):
    replayer, state = replayer
    state.fails = True
    assert [replayer.run({"x": torch.ones(1)}) for _ in range(3)] == [None] * 3
    state.fails = False
    assert [replayer.run({"x": torch.ones(1)}) for _ in range(4)] == [None] * 4
    # An empty capture has followed the broken one, to release the random generator.
    assert len(state.pools) == 2 and state.streams == ["outer"]
