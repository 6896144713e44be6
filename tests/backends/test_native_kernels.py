"""The compiled kernels against torch's float64 operations, for every vector width that this processor has."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from caffe_compat.backends.native import kernels, planned_stage, sample_stage, separable, suitability
from caffe_compat.backends.native.compiling import Target
from caffe_compat.backends.native.direct_pairs import suits_pairs
from caffe_compat.backends.native.engine import NativeEngine
from caffe_compat.backends.native.memory import Arena, aligned
from caffe_compat.backends.native.winograd import WinogradConvolution
from caffe_compat.backends.native.winograd_forms import best_form
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.graph import ops
from caffe_compat.graph.graph import Graph, Node
from caffe_compat.graph.passes import optimised
from caffe_compat.lowering import analyse
from caffe_compat.schema.geometry import Window
from caffe_compat.schema.messages import pb
from caffe_compat.schema.signature import Signature
from tests.networks import (
    CLASSIFIER,
    EVERYDAY,
    RESIDUAL,
    SIDES,
    assert_same,
    bilinear,
    built,
    conv,
    data,
    deconv,
    layer,
    layer_by_layer,
    noise,
    norm,
    pool,
)

pytestmark = pytest.mark.skipif(suitability.machine_obstacle() is not None, reason="needs Linux, x86-64 and AVX2")

# As a processor from 2013 has it: no AVX-512, VNNI or bf16.
OLD = Target(
    "haswell", ("64bit", "avx", "avx2", "cmov", "cx8", "fma", "sse", "sse2", "sse3", "sse4.1", "sse4.2", "ssse3")
)
TARGETS = pytest.mark.parametrize("target", [None, OLD], ids=["here", "avx2"])


def engine_for(net, target=None, numbers="fp32"):
    analysis = analyse(net, net.outputs)
    graph = optimised(analysis.graph)
    return NativeEngine(graph, Metadata(analysis.signature, analysis.locality, numbers), target)


def convolved(op, x, adds=False, target=None, numbers="fp32"):
    """What the kernel gives, and what it should."""
    window, weight, bias = op.window, torch.tensor(op.weight).double(), torch.tensor(op.bias).double()
    expected = functional.conv2d(
        torch.tensor(x.copy()).double(), weight, bias, window.stride, window.before, window.dilation, op.groups
    ).numpy()
    blobs = {"x": x} | ({"addend": noise(*expected.shape, seed=3)} if adds else {})
    expected = expected + blobs.get("addend", 0)
    shapes = {name: blob.shape for name, blob in blobs.items()}
    graph = Graph(shapes, (Node(op, tuple(blobs), ("y",), "test"),), {"y": "y"})
    signature = Signature(shapes, {"y": expected.shape}, dict.fromkeys(blobs, ()), "bvlc", pb.NetParameter())
    found = NativeEngine(graph, Metadata(signature, None, numbers), target)(blobs)
    return found, {"y": np.maximum(expected, 0) if op.relu else expected}


def filters(outputs, inputs, kernel=(3, 3), stride=(1, 1), pad=(1, 1), dilation=(1, 1), groups=1, relu=True):
    weight = noise(outputs, inputs // groups, *kernel, seed=1) / np.float32(np.sqrt(inputs // groups * np.prod(kernel)))
    return ops.Conv(weight, noise(outputs, seed=2), Window(kernel, stride, pad, pad, dilation), groups, relu)


def with_zeros(x, share):
    """Channels last, as a layer's input lies."""
    kept = np.random.default_rng(5).random(x.shape) >= share
    return np.ascontiguousarray((x * kept).transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


@TARGETS
@pytest.mark.parametrize("numbers", ["fp32", "int16"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "kernel", "size"),
    [(128, 64, 1, (21, 30)), (1000, 150, 1, (3, 5)), (250, 200, 1, (1, 1)), (384, 50, 2, (9, 8)), (128, 64, 2, (1, 2))],
)
def test_zeros_are_skipped_in_full_precision(monkeypatch, target, numbers, outputs, inputs, kernel, size):
    monkeypatch.setenv("CAFFE_COMPAT_THREADS", "2")  # with many, each has too few outputs
    op = filters(outputs, inputs, (kernel, kernel), (kernel, 1), (kernel - 1,) * 2)
    x = with_zeros(noise(2, inputs, *size), 0.8)
    x[1, :, 0] = 0
    assert_same(*convolved(op, x, True, target, numbers), 2e-6)


@TARGETS
def test_parts_with_and_without_zeros_meet_in_one_picture_and_a_nan_is_no_zero(target):
    x = with_zeros(noise(1, 70, 40, 30), np.linspace(0, 1, 40)[:, None])
    x[0, 69, 38, 3] = np.nan
    found, expected = convolved(filters(128, 70, (1, 1), pad=(0, 0)), x, target=target)
    assert np.isnan(found["y"]).sum() == 128
    np.testing.assert_allclose(found["y"], expected["y"], atol=1e-5)


@pytest.fixture
def always_winograd(monkeypatch):
    monkeypatch.setattr(WinogradConvolution, "cost", lambda *_: 0)


@TARGETS
@pytest.mark.parametrize(("numbers", "tolerance"), [("fp32", 5e-6), ("int16", 1e-2)])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel": (5, 5)},
        {"kernel": (7, 7), "pad": (3, 2)},
        {"kernel": (4, 6)},
        {"kernel": (5, 5), "stride": (2, 2)},
        {"kernel": (7, 7), "stride": (2, 2), "pad": (3, 3)},
        {"kernel": (11, 11), "stride": (4, 4), "pad": (0, 0)},
        {"dilation": (3, 3), "pad": (3, 1)},
        {"kernel": (7, 7), "dilation": (2, 2), "pad": (6, 6)},
    ],
    ids=str,
)
def test_winograd_in_pieces(always_winograd, target, numbers, tolerance, window):
    op = filters(48, 35, **window)
    assert best_form(op)
    for size in ((11, 11), (30, 43)):
        assert_same(*convolved(op, noise(1, 35, *size), True, target, numbers), tolerance)


@TARGETS
@pytest.mark.parametrize(("numbers", "tolerance"), [("fp32", 5e-6), ("int16", 1e-2)])
@pytest.mark.parametrize(("inputs", "outputs", "adds"), [(32, 128, False), (13, 21, True), (45, 37, True)])
def test_winograd(always_winograd, target, numbers, tolerance, inputs, outputs, adds):
    for size, pad in (((1, 1), (1, 1)), ((3, 6), (0, 0)), ((45, 62), (1, 1)), ((5, 4), (7, 2))):
        op = filters(outputs, inputs, pad=pad, relu=adds)
        assert_same(*convolved(op, noise(2, inputs, *size), adds, target, numbers), tolerance)


@TARGETS
@pytest.mark.parametrize("level", [0, 1e-20, 1, 1e20])
def test_int16_cannot_overflow_whatever_the_range(always_winograd, target, level):
    """Equal weights, and patches whose signs suit each plane in turn, give the largest sums that there can be."""
    op = ops.Conv(np.ones((64, 2048, 3, 3), np.float32), np.zeros(64, np.float32), Window((3, 3)))
    signs = np.sign(noise(1, 1, 10, 42))
    signs[..., :6] = 1
    found, expected = convolved(op, np.float32(signs * level).repeat(2048, 1), target=target, numbers="int16")
    np.testing.assert_allclose(found["y"], expected["y"], rtol=0, atol=0.05 * 9 * 2048 * level + 1e-20 * (level == 0))


@TARGETS
@pytest.mark.parametrize(("inputs", "outputs", "adds"), [(34, 70, True), (2048, 64, False)])
def test_pointwise_in_int16(target, inputs, outputs, adds):
    op = filters(outputs, inputs, (1, 1), pad=(0, 0), relu=adds)
    assert suits_pairs(op)
    op.weight[0] = 1 / inputs  # with the row of ones below, the largest sum that there can be
    for size in ((1, 1), (13, 17)):
        x = noise(1, inputs, *size)
        x[:, :, 0] = 1
        assert_same(*convolved(op, x, adds, target, "int16"), 1e-2)


@TARGETS
@pytest.mark.parametrize(
    ("inputs", "window"),
    [
        (3, {"kernel": (7, 7), "stride": (2, 2), "pad": (3, 3)}),
        (5, {"kernel": (3, 4), "stride": (1, 3), "dilation": (2, 1)}),
        (5, {"kernel": (3, 3), "dilation": (1, 2)}),
        (19, {"stride": (2, 2), "pad": (0, 2)}),
        (1024, {"stride": (2, 2)}),
    ],
    ids=str,
)
def test_any_window_in_int16(target, inputs, window):
    op = filters(70, inputs, **window)
    assert suits_pairs(op)
    op.weight[0] = 1 / op.weight[0].size
    with_gaps = noise(1, 9, 14, inputs + 2)[..., 2:].transpose(0, 3, 1, 2)
    for x in [with_gaps, noise(1, inputs, 9, 14)][: 1 + (inputs < 6)]:  # more planes stay in fp32
        x[:, :, :4] = 1
        found, expected = convolved(op, x, True, target, "int16")
        assert 1e-5 < np.linalg.norm(found["y"] - expected["y"]) / np.linalg.norm(expected["y"]) < 3e-3


PAIRS = {
    name: st.tuples(*[st.integers(low, high)] * 2)
    for name, low, high in (("kernel", 1, 4), ("stride", 1, 3), ("pad", 0, 3), ("dilation", 1, 2))
}


@TARGETS
@settings(max_examples=12)
@given(st.fixed_dictionaries(PAIRS), st.sampled_from([(3, 64), (5, 1), (10, 21)]), st.booleans())
def test_direct(target, window, channels, planar):
    x = noise(1, channels[0], 9, 23) if planar else noise(1, 9, 23, channels[0]).transpose(0, 3, 1, 2)
    assert_same(*convolved(filters(*channels[::-1], **window), x[..., ::-1], True, target), 2e-6)


@TARGETS
@pytest.mark.parametrize(
    ("channels", "window"),
    [(32, {}), (19, {"kernel": (5, 5), "stride": (2, 2), "pad": (2, 2)}), (2, {"kernel": (2, 3), "dilation": (3, 2)})],
)
def test_depthwise(target, channels, window):
    for size in ((4, 5), (11, 37)):
        op = filters(channels, channels, groups=channels, **window)
        assert_same(*convolved(op, noise(1, channels, *size), channels == 19, target), 2e-6)


@TARGETS
@pytest.mark.parametrize("channels", [1, 64])
def test_projection(target, channels):
    assert_same(*convolved(filters(1, channels, (1, 1), pad=(0, 0)), noise(1, channels, 5, 7), True, target), 2e-6)


@TARGETS
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(48, 64, 2), (64, 64, 16), (6, 24, 6), (15, 9, 3)])
def test_groups(target, inputs, outputs, groups):
    assert_same(*convolved(filters(outputs, inputs, groups=groups), noise(2, inputs, 9, 14), True, target), 5e-6)


# Blobs that are made inside a Concat's, one of them nested, beside one that is used twice and one that is an input.
DENSE = (
    data(1, 6, 9, 11) + conv("a", "data", 19) + pool("b", "a", 3, 1, "pad: 1")
    + layer("Concat", "ab", "a", "b") + layer("Split", "c", "ab") + norm("c") + layer("ReLU", "c", "c")
    + conv("d", "c", 256, 1) + conv("e", "d", 256, 3, more="group: 256")
    + layer("Concat", "all", "ab", "data", "e", "a", "e") + conv("f", "all", 5, 3, more="stride: 2")
    + layer("Concat", "again", "b", "d")
)  # fmt: skip
ACTIVATED = (
    data(1, 6, 9, 11) + conv("a", "data", 24, 1) + layer("ReLU6", "a6", "a")
    + conv("b", "a6", 7) + layer("ReLU", "leaky", "b", settings="relu_param { negative_slope: 0.1 }")
    + conv("c", "a6", 7, 1) + layer("Sigmoid", "gate", "c") + conv("d", "a6", 7, 1)
    + layer("Eltwise", "gated", "leaky", "gate", "d", settings="eltwise_param { operation: PROD }")
    + layer("PReLU", "p", "gated") + layer("Eltwise", "most", "p", "d", settings="eltwise_param { operation: MAX }")
    + layer("LRN", "n5", "most", settings="lrn_param { alpha: 2 }")
    + layer("LRN", "n3", "a6", settings="lrn_param { local_size: 3 alpha: 1 beta: 0.5 k: 2 }")
    + layer("LRN", "odd", "a6", settings="lrn_param { alpha: 1 beta: 0.6 }") + conv("after", "odd", 3, 1)
)  # fmt: skip
ENLARGED = (
    data(1, 6, 9, 11) + conv("a", "data", 19, 1)
    + layer("Interp", "linear", "a", settings="interp_param { zoom_factor: 3 }")
    + layer("Upsample", "nearest", "a", settings="upsample_param { scale: 2 }")
    + deconv("up", "a", 5, 4, 2, 1) + deconv("whole", "a", 5, 2, 2) + deconv("gaps", "a", 2, 2, 3)
    + layer("Concat", "both", "whole", "up", "nearest")
)  # fmt: skip
# A layer that is no graph operation, between two that are.
MIXED = (
    data(1, 6, 9, 11) + conv("a", "data", 8)
    + layer("Resample", "b", "a", settings="resample_param { width: 7 height: 5 }")
    + conv("c", "b", 4) + layer("Softmax", "shares", "c")
)  # fmt: skip
# A depthwise Conv between two others, after one only, and before one only.
SEPARABLE = (
    data(1, 3, 9, 11) + conv("a", "data", 19, more="stride: 2") + layer("ReLU6", "a", "a")
    + conv("b", "a", 19, more="group: 19") + layer("ReLU", "b", "b") + conv("c", "b", 40, 1)
    + conv("d", "c", 64, 1) + conv("e", "d", 64, pad=2, more="group: 64 dilation: 2") + conv("f", "e", 40, 1)
    + layer("Eltwise", "sum", "c", "f") + conv("g", "sum", 40, 5, more="group: 40 stride: 2") + conv("h", "g", 70, 1)
    + conv("i", "sum", 70, 1, more="stride: 2") + conv("j", "i", 70, more="group: 70") + layer("Eltwise", "k", "j", "h")
    + conv("l", "sum", 6, 1) + conv("m", "l", 6, 2, more="group: 6 stride: 3") + layer("Concat", "n", "k", "h")
)  # fmt: skip
OTHERS = (
    data(1, 6, 9, 11)
    + pool("max", "data", 3, 2, "pad: 1") + pool("mean", "data", 3, 2, "pool: AVE")
    + pool("padded", "data", 3, 1, "pool: AVE pad: 1")
    + layer("Pooling", "whole", "data", settings="pooling_param { pool: AVE global_pooling: true }")
    + bilinear("even", "data", 6, 4) + bilinear("odd", "data", 6, 2, 1, 3) + layer("PReLU", "leaky", "data")
    + norm("leaky") + layer("Slice", "a b", "leaky") + layer("MaxSelection", "best", "a", "b")
    + layer("Softmax", "shares", "data")
)  # fmt: skip


@TARGETS
@pytest.mark.parametrize(
    "text",
    [OTHERS, SIDES, RESIDUAL, CLASSIFIER, EVERYDAY, DENSE, ACTIVATED, ENLARGED, MIXED],
    ids=["others", "sides", "residual", "fc", "everyday", "dense", "activated", "enlarged", "mixed"],
)
def test_networks(target, text):
    net = built(text)
    engine, shape = engine_for(net, target), net.inputs["data"]
    batch = np.int8(noise(3, shape[1], 13, 12) * 3)
    channels_last = noise(shape[0], *shape[2:], shape[1], seed=4).transpose(0, 3, 1, 2)
    # The sizes share their memory, and each comes back to a plan that was made before.
    blobs = [noise(*shape), batch, channels_last, noise(*shape, seed=5), batch[::-1]]
    for blob, found in [(blob, engine({"data": blob})) for blob in blobs]:
        assert_same(found, layer_by_layer(net, {"data": np.array(blob, np.float32, order="C")}), 1e-5)


@TARGETS
@pytest.mark.parametrize(
    ("threads", "numbers", "tolerance"), [("1", "fp32", 1e-5), ("3", "fp32", 1e-5), ("2", "int16", 5e-3)]
)
def test_depthwise_convolutions_run_row_by_row_with_their_neighbours(monkeypatch, target, threads, numbers, tolerance):
    monkeypatch.setenv("CAFFE_COMPAT_THREADS", threads)
    monkeypatch.setattr(separable, "_LEAST_BLOB", 0)
    net = built(SEPARABLE)
    engine = engine_for(net, target, numbers)
    for shape in ((1, 3, 1, 150), (2, 3, 37, 161), (1, 3, 9, 11)):
        blobs = {"data": noise(*shape)}
        assert_same(engine(blobs), layer_by_layer(net, blobs), tolerance)


@pytest.mark.parametrize("threads", ["1", "2", "3"])
def test_a_batch_shares_a_large_dense_layer_and_gives_each_sample_its_own_result(monkeypatch, threads):
    monkeypatch.setenv("CAFFE_COMPAT_THREADS", threads)
    wide = layer(
        "InnerProduct", "fc", "a", settings='inner_product_param { num_output: 300 weight_filler { type: "msra" } }'
    )
    net = built(data(1, 6, 9, 11) + conv("a", "data", 16) + wide + layer("ReLU", "fc", "fc"))
    blobs = {"data": noise(7, 6, 9, 11)}
    assert_same(engine_for(net)(blobs), layer_by_layer(net, blobs), 1e-5)


@pytest.mark.parametrize(("threads", "batch"), [("1", 3), ("2", 2), ("2", 19), ("3", 7)])
@pytest.mark.parametrize("text", [RESIDUAL, SIDES, CLASSIFIER], ids=["residual", "sides", "classifier"])
def test_groups_of_samples_go_through_deep_layers_together(monkeypatch, always_winograd, threads, batch, text):
    monkeypatch.setenv("CAFFE_COMPAT_THREADS", threads)
    net = built(text)
    blobs = {name: noise(batch, *shape[1:]) for name, shape in engine_for(net).signature.inputs.items()}
    expected, batches = layer_by_layer(net, blobs), set()
    convolve = kernels._channels_last
    monkeypatch.setattr(kernels, "_channels_last", lambda *given: batches.add(len(given[2])) or convolve(*given))
    monkeypatch.setattr(sample_stage, "_CACHED_WORDS", 1)
    # Which layers count as deep decides where the graph is cut.
    for least in (0, 200, 600):
        monkeypatch.setattr(
            sample_stage,
            "_weights",
            lambda op, least=least: (op.weight.size > least) << 30 if isinstance(op, ops.Conv) else 0,
        )
        assert_same(engine_for(net)(blobs), expected, 1e-4)
    assert max(batches) > 1


@pytest.mark.parametrize("numbers", ["fp32", "int16"])
def test_a_sample_of_a_group_does_not_disturb_the_others(numbers):
    net = built(data(1, 512, 5, 5) + conv("a", "data", 512) + conv("b", "a", 512, 1))
    x = noise(5, 512, 5, 5)
    x[1], x[3] = np.nan, x[3] * 1e6
    found, expected = engine_for(net, numbers=numbers)({"data": x})["b"], layer_by_layer(net, {"data": x[::2]})
    assert_same({"b": found[::2]}, expected, 1e-5 if numbers == "fp32" else 1e-2)


@TARGETS
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 11, 3, 600), 1), ((3, 1100, 2), 2), ((2, 5, 32), -1), ((3, 1000), 1), ((2, 4, 3), 1), ((9,), 0)],
)
def test_softmax(target, shape, axis):
    net = built(data(*shape) + layer("Softmax", "prob", "data", settings=f"softmax_param {{ axis: {axis} }}"))
    x = noise(*shape) * 4 - 200
    x.flat[:2] = -np.inf, -400
    x.flat[-1] = np.nan if len(shape) > 1 else -190
    expected = torch.tensor(x).double().softmax(axis).float().numpy()
    np.testing.assert_allclose(engine_for(net, target)({"data": x})["prob"], expected, rtol=3e-6)


def test_prior_boxes_are_worked_out_once_for_a_size(monkeypatch):
    net = built(
        data(1, 3, 24, 24) + layer("PriorBox", "priors", "data", "data", settings="prior_box_param { min_size: 4 }")
    )
    engine, blobs = engine_for(net), {"data": noise(1, 3, 24, 24)}
    engine(blobs)
    steps = []
    monkeypatch.setattr(planned_stage, "run_plans", lambda plans, _: steps.extend(plans[0].steps))
    assert_same(engine(blobs), layer_by_layer(net, blobs), 1e-6)
    assert not steps


def test_memory_grows_for_a_large_picture_and_is_given_back():
    net = built(data(1, 3, 8, 8) + conv("a", "data", 64, 1) + conv("b", "a", 1))
    engine, resident = engine_for(net), []
    for side in (8, 800, 8):
        blobs = {"data": noise(1, 3, side, side)}
        found = engine.run_whole(blobs)
        assert_same(
            {"b": found["b"][..., :7, :7]},
            {"b": layer_by_layer(net, {"data": blobs["data"][..., :8, :8]})["b"][..., :7, :7]},
            1e-5,
        )
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE"))
    assert resident[1] - resident[2] > 800 * 800 * 64 * 4 / 2


@TARGETS
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (3, 1, 2), (2, 3, 1)])
def test_unpooling(target, window):
    kernel, stride, pad = window
    text = data(1, 19, 9, 11) + pool("small mask", "data", kernel, stride, f"pad: {pad}")
    net = built(text + layer("Upsample", "big", "small", "mask") + layer("Split", "indices", "mask"))
    for shape in ((1, 19, 9, 11), (2, 19, 4, 3)):
        blobs = {"data": noise(*shape).round()}  # with ties
        assert_same(engine_for(net, target)(blobs), layer_by_layer(net, blobs), 0)


def test_memory_is_used_again_only_when_no_view_is_left():
    arena = Arena(aligned((1024,)))
    view = arena.empty(8, 8, 4)[2:, 2:]
    address = arena.memory.ctypes.data
    assert not np.shares_memory(view, arena.empty(8, 8, 4))
    del view
    assert address in {blob.ctypes.data for blob in [arena.empty(8, 8, 3), arena.empty(8, 8, 3)]}
