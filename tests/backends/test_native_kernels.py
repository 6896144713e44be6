"""The compiled kernels against torch's float64 operations, for every vector width that this processor has."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from caffe_compat.backends.native import suitability
from caffe_compat.backends.native.compiling import Target
from caffe_compat.backends.native.engine import NativeEngine
from caffe_compat.backends.native.memory import Arena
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
    data,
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
    assert suitability.obstacle(graph) is None
    return NativeEngine(graph, Metadata(analysis.signature, analysis.locality, numbers), target)


def convolved(conv, x, adds=False, target=None, numbers="fp32"):
    """What the kernel gives, and what it should."""
    window, weight, bias = conv.window, torch.tensor(conv.weight).double(), torch.tensor(conv.bias).double()
    expected = functional.conv2d(
        torch.tensor(x.copy()).double(), weight, bias, window.stride, window.before, window.dilation, conv.groups
    ).numpy()
    blobs = {"x": x} | ({"addend": noise(*expected.shape, seed=3)} if adds else {})
    expected = expected + blobs.get("addend", 0)
    shapes = {name: blob.shape for name, blob in blobs.items()}
    graph = Graph(shapes, (Node(conv, tuple(blobs), ("y",), "test"),), {"y": "y"})
    signature = Signature(shapes, {"y": expected.shape}, dict.fromkeys(blobs, ()), "bvlc", pb.NetParameter())
    found = NativeEngine(graph, Metadata(signature, None, numbers), target)(blobs)
    return found, {"y": np.maximum(expected, 0) if conv.relu else expected}


def filters(outputs, inputs, kernel=(3, 3), stride=(1, 1), pad=(1, 1), dilation=(1, 1), groups=1, relu=True):
    weight = noise(outputs, inputs // groups, *kernel, seed=1) / np.float32(np.sqrt(inputs // groups * np.prod(kernel)))
    return ops.Conv(weight, noise(outputs, seed=2), Window(kernel, stride, pad, pad, dilation), groups, relu)


@TARGETS
@pytest.mark.parametrize(("numbers", "tolerance"), [("fp32", 5e-6), ("int16", 1e-2)])
@pytest.mark.parametrize(("inputs", "outputs", "adds"), [(32, 128, False), (13, 21, True)])
def test_winograd(target, numbers, tolerance, inputs, outputs, adds):
    for size, pad in (((1, 1), (1, 1)), ((3, 6), (0, 0)), ((45, 62), (1, 1)), ((5, 4), (7, 2))):
        conv = filters(outputs, inputs, pad=pad, relu=adds)
        assert suitability.suits_winograd(conv)
        assert_same(*convolved(conv, noise(2, inputs, *size), adds, target, numbers), tolerance)


@TARGETS
@pytest.mark.parametrize("level", [0, 1e-20, 1, 1e20])
def test_int16_cannot_overflow_whatever_the_range(target, level):
    """Equal weights, and patches whose signs suit each plane in turn, give the largest sums that there can be."""
    conv = ops.Conv(np.ones((64, 2048, 3, 3), np.float32), np.zeros(64, np.float32), Window((3, 3)))
    signs = np.sign(noise(1, 1, 10, 42))
    signs[..., :6] = 1
    found, expected = convolved(conv, np.float32(signs * level).repeat(2048, 1), target=target, numbers="int16")
    np.testing.assert_allclose(found["y"], expected["y"], rtol=0, atol=0.05 * 9 * 2048 * level + 1e-20 * (level == 0))


@TARGETS
@pytest.mark.parametrize(("inputs", "outputs", "adds"), [(26, 40, True), (2048, 64, False)])
def test_pointwise_in_int16(target, inputs, outputs, adds):
    conv = filters(outputs, inputs, (1, 1), pad=(0, 0), relu=adds)
    assert suitability.suits_pointwise_pairs(conv)
    conv.weight[0] = 1 / inputs  # with the row of ones below, the largest sum that there can be
    for size in ((1, 1), (13, 17)):
        x = noise(1, inputs, *size)
        x[:, :, 0] = 1
        assert_same(*convolved(conv, x, adds, target, "int16"), 1e-2)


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
        conv = filters(channels, channels, groups=channels, **window)
        assert_same(*convolved(conv, noise(1, channels, *size), channels == 19, target), 2e-6)


@TARGETS
@pytest.mark.parametrize("channels", [1, 64])
def test_projection(target, channels):
    assert_same(*convolved(filters(1, channels, (1, 1), pad=(0, 0)), noise(1, channels, 5, 7), True, target), 2e-6)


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
    "text", [OTHERS, SIDES, RESIDUAL, CLASSIFIER, EVERYDAY], ids=["others", "sides", "residual", "fc", "everyday"]
)
def test_networks(target, text):
    net = built(text)
    engine, shape = engine_for(net, target), net.inputs["data"]
    for blob in (noise(*shape), np.int8(noise(3, shape[1], 13, 12) * 3)):
        assert_same(engine({"data": blob}), layer_by_layer(net, {"data": np.float32(blob)}), 1e-5)


@TARGETS
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (3, 1, 2), (2, 3, 1)])
def test_unpooling(target, window):
    kernel, stride, pad = window
    text = data(1, 19, 9, 11) + pool("small mask", "data", kernel, stride, f"pad: {pad}")
    net = built(text + layer("Upsample", "big", "small", "mask") + layer("Split", "indices", "mask"))
    for shape in ((1, 19, 9, 11), (2, 19, 4, 3)):
        blobs = {"data": noise(*shape).round()}  # with ties
        assert_same(engine_for(net, target)(blobs), layer_by_layer(net, blobs), 0)


def test_results_are_the_same_for_any_number_of_threads_and_callers(monkeypatch):
    net, inputs = built(SIDES), [{"data": noise(1, 3, 20 + 7 * seed, 50, seed=seed)} for seed in range(12)]
    monkeypatch.setenv("CAFFE_COMPAT_THREADS", "1")
    expected = list(map(engine_for(net), inputs))
    for threads in ("2", "5"):
        monkeypatch.setenv("CAFFE_COMPAT_THREADS", threads)
        with ThreadPoolExecutor(3) as callers:
            for found, alone in zip(callers.map(engine_for(net), inputs), expected, strict=True):
                assert_same(found, alone, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_can_go_on(monkeypatch):
    monkeypatch.setenv("CAFFE_COMPAT_THREADS", "2")
    engine, blobs = engine_for(built(SIDES)), {"data": noise(1, 3, 30, 30)}
    expected = engine(blobs)["edges"]
    if not (child := os.fork()):
        os._exit(int(not np.array_equal(engine(blobs)["edges"], expected)))
    assert os.waitpid(child, 0)[1] == 0


def test_memory_is_used_again_only_when_no_view_is_left():
    arena = Arena()
    view = arena.empty(8, 8, 4)[2:, 2:]
    address = view.base.ctypes.data
    assert not np.shares_memory(view, arena.empty(8, 8, 4))
    del view
    assert address in {blob.ctypes.data for blob in [arena.empty(8, 8, 3), arena.empty(8, 8, 3)]}
