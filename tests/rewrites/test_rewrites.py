"""Each rewrite must do its job, keep the network's results, and leave alone what it cannot keep."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from caffe_compat.inference.engine.torch_ops import TorchFunctions
from caffe_compat.rewrites import ops
from caffe_compat.rewrites.affine import fold_affine
from caffe_compat.rewrites.bilinear import enlarge_bilinear
from caffe_compat.rewrites.fusion import fuse_into_convolutions
from caffe_compat.rewrites.graph import Program
from caffe_compat.rewrites.lifting import lift
from caffe_compat.rewrites.margins import narrow_margins
from caffe_compat.rewrites.pipeline import optimised
from caffe_compat.rewrites.references import crop_like_earlier
from caffe_compat.rewrites.side_outputs import merge_side_outputs
from caffe_compat.rewrites.storing import pack_graph, unpack_graph
from caffe_compat.rewrites.subpixel import convolve_subpixels
from caffe_compat.rewrites.trims import merge_trims
from tests.engine.networks import (
    CLASSIFIER,
    RESIDUAL,
    SIDES,
    UNPOOLING,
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
    relu,
)

INPUT = data(1, 4, 12, 14)


def rewritten(net, *rewrites, outputs=None, sizes=((12, 14), (7, 9))):
    """The graph after the rewrites, once it has been shown to compute what the layers do."""
    net = built(net) if isinstance(net, str) else net
    graph = lift(net, outputs or net.outputs)
    for rewrite in rewrites:
        graph = rewrite(graph)
    program = Program(graph, TorchFunctions(torch.device("cpu"), torch.float32))
    for size in sizes:
        blob = noise(2, net.inputs["data"][1], *size)
        found = {name: top.detach().numpy() for name, top in program({"data": torch.tensor(blob)}).items()}
        assert_same(found, layer_by_layer(net, {"data": blob}, outputs), 1e-5)
        shapes = graph.shapes({"data": blob.shape})
        assert [shapes[value] for value in graph.outputs.values()] == [top.shape for top in found.values()]
    return graph


def kinds(graph):
    return " ".join(type(node.op).__name__ for node in graph.nodes)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (layer("Dropout", "y", "data") + layer("Split", "a b", "y"), ""),
        (
            layer("PReLU", "y", "data") + layer("ReLU", "z", "y", settings="relu_param { negative_slope: 3 }"),
            "Rectify Rectify",
        ),
        (layer("Power", "y", "data", settings="power_param { scale: 2 shift: -1 }"), "Affine"),
        (layer("Power", "y", "data", settings="power_param { power: 2 }"), "Opaque"),
        (layer("BatchNorm", "y", "data", settings="batch_norm_param { use_global_stats: false }"), "Opaque"),
        (layer("Scale", "y", "data", settings="scale_param { axis: 1 num_axes: 0 }"), "Affine"),
        (layer("Eltwise", "y", "data", "data", settings="eltwise_param { coeff: [1, -3] }"), "Affine Combine"),
        (
            layer("Slice", "a b", "data") + layer("MaxSelection", "y", "a", "b"),
            "Channels Channels Concat Combine Channels Channels Combine",
        ),
        (pool("y", "data", 1, 2), "Opaque"),
        (pool("y", "data", 3, 2, "pad: 1 pool: AVE"), "Opaque"),
        (pool("y", "data", 3, 1, "pad: 2 pool: AVE") + pool("z", "y", 3, 2, "pad: 2"), "Pool Pool"),
    ],
)
def test_lifting_keeps_each_layers_meaning(text, expected):
    assert kinds(rewritten(INPUT + text)) == expected


def test_a_scale_along_rows_is_not_taken_for_one_along_channels():
    text = data(1, 2, 2, 2) + layer("Scale", "y", "data", settings="scale_param { axis: 2 }")
    assert kinds(rewritten(text, sizes=[(2, 2)])) == "Opaque"


def test_only_what_the_output_needs_is_kept():
    assert kinds(rewritten(SIDES, outputs=["k1"])) == "Conv Rectify Conv Rectify Conv Crop"


@pytest.mark.parametrize(
    ("text", "outputs", "expected"),
    [
        (conv("a", "data", 6, more="group: 2") + norm("a"), None, "Conv"),
        (deconv("a", "data", 6, 3, 2, 1, "group: 2") + norm("a"), None, "Deconv Trim"),
        (norm("data") + conv("a", "data", 6, pad=0), None, "Conv"),
        (norm("data") + conv("a", "data", 6, pad=1), None, "Affine Conv"),
        (conv("a", "data", 6) + layer("Bias", "b", "a"), ["a", "b"], "Conv Affine"),
        (conv("a", "data", 6) + relu("a") + norm("a"), None, "Conv Rectify Affine"),
    ],
)
def test_fold_affine(text, outputs, expected):
    assert kinds(rewritten(INPUT + text, fold_affine, outputs=outputs)) == expected


@pytest.mark.parametrize(("factor", "kernel", "pad"), [(2, 4, 0), (2, 4, 1), (2, 3, 0), (4, 7, 2), (8, 16, 4)])
def test_bilinear_deconvolutions_become_enlargements(factor, kernel, pad):
    net = built(INPUT + bilinear("y", "data", 4, factor, pad, kernel))
    net.steps[-1].layer.blobs[0].detach()[1] *= -2
    graph = rewritten(net, enlarge_bilinear, merge_trims, sizes=[(12, 14), (1, 1)])
    assert kinds(graph) == "Affine Enlarge Trim"


def test_a_dense_deconvolution_is_an_enlargement_only_while_it_is_diagonal():
    net = built(INPUT + deconv("y", "data", 4, 4, 2))
    weight, taps = net.steps[-1].layer.blobs[0].detach(), torch.tensor([0.25, 0.75, 0.75, 0.25])
    weight.copy_(torch.eye(4)[:, :, None, None] * torch.outer(taps, taps))
    assert kinds(rewritten(net, enlarge_bilinear)) == "Enlarge Trim Affine"
    weight[0, 1, 2, 2] = 1e-3
    assert kinds(rewritten(net, enlarge_bilinear)) == "Deconv"
    weight[0, 1, 2, 2], weight[0, 0, 2, 2] = 0, 0.5626
    assert kinds(rewritten(net, enlarge_bilinear)) == "Deconv"


@given(st.integers(1, 7), st.integers(1, 4), st.integers(0, 2), st.sampled_from([1, 2]))
def test_deconvolutions_become_convolutions(kernel, stride, pad, groups):
    text = INPUT + deconv("y", "data", 6, kernel, stride, pad, f"group: {groups}")
    assert ("Deconv" in kinds(rewritten(text, convolve_subpixels, merge_trims))) == (stride > kernel)


def test_a_dilated_deconvolution_stays():
    assert kinds(rewritten(INPUT + deconv("y", "data", 2, 3, 2, more="dilation: 2"), convolve_subpixels)) == "Deconv"


def test_a_trim_joins_the_crop_after_it():
    text = (
        INPUT
        + deconv("y", "data", 4, 3, 2, 1)
        + layer("Crop", "z", "y", "data", settings="crop_param { offset: [1, 2] }")
    )
    assert kinds(rewritten(text, merge_trims)) == "Deconv Crop"


def test_side_outputs_absorb_the_fusing_convolution():
    before = rewritten(SIDES, enlarge_bilinear)
    after = rewritten(SIDES, enlarge_bilinear, merge_side_outputs)
    assert "Concat" not in kinds(after)
    assert kinds(after).split().count("Conv") == kinds(before).split().count("Conv") - 1


def test_side_outputs_that_are_asked_for_keep_their_values():
    assert "Concat" not in kinds(rewritten(SIDES, enlarge_bilinear, merge_side_outputs, outputs=["k2", "edges"]))


def test_a_mix_that_adds_channels_stays_after_the_enlargement():
    text = INPUT + bilinear("up", "data", 4, 2) + conv("y", "up", 8, 1)
    assert kinds(rewritten(text, enlarge_bilinear, merge_side_outputs)) == "Enlarge Trim Conv"


@pytest.mark.parametrize(
    ("text", "outputs", "expected"),
    [
        (layer("Eltwise", "y", "data", "a") + relu("y"), None, "Conv"),
        (relu("a") + layer("Eltwise", "y", "data", "a"), None, "Conv Combine"),
        (layer("Eltwise", "y", "a", "a"), None, "Conv Combine"),
        (layer("ReLU", "y", "a"), ["a", "y"], "Conv Rectify"),
        (layer("ReLU", "y", "a", settings="relu_param { negative_slope: 0.1 }"), None, "Conv Rectify"),
    ],
)
def test_fusion(text, outputs, expected):
    assert kinds(rewritten(INPUT + conv("a", "data", 4) + text, fuse_into_convolutions, outputs=outputs)) == expected


@pytest.mark.parametrize(("pad", "expected"), [(1, "Enlarge Crop Conv"), (0, "Conv Enlarge Crop Combine")])
def test_being_a_crops_reference_does_not_keep_a_convolution_from_fusing(pad, expected):
    text = conv("a", "data", 4, 3, pad) + bilinear("up", "data", 4, 2) + layer("Crop", "cut", "up", "a")
    rewrites = (enlarge_bilinear, merge_trims, crop_like_earlier, fuse_into_convolutions)
    assert kinds(rewritten(INPUT + text + layer("Eltwise", "y", "a", "cut"), *rewrites)) == expected


def test_a_wide_pad_is_narrowed():
    graph = rewritten(SIDES, narrow_margins, sizes=[(1, 1), (8, 9), (10, 11)])
    assert graph.nodes[0].op.window.before == (7, 7)
    assert sum(isinstance(node.op, ops.Stretch) for node in graph.nodes) >= 2


def test_an_ordinary_pad_is_not():
    assert "Stretch" not in kinds(rewritten(RESIDUAL, narrow_margins))


STEPS = st.one_of(
    st.tuples(st.just("conv"), st.sampled_from([1, 2, 3, 5]), st.integers(1, 2), st.integers(0, 9)),
    st.tuples(st.sampled_from(["MAX", "AVE"]), st.integers(2, 3), st.just(2), st.integers(0, 1)),
)


@given(st.integers(10, 40), st.integers(1, 3), st.lists(STEPS, min_size=2, max_size=5))
def test_margins_hold_for_any_chain_and_size(pad, stride, steps):
    text = data(1, 2, 160, 160) + conv("b0", "data", 3, 3, pad, f"stride: {stride}") + relu("b0")
    for index, (kind, kernel, step, step_pad) in enumerate(steps):
        names = f"b{index + 1}", f"b{index}"
        if kind == "conv":
            text += conv(*names, 3, kernel, step_pad, f"stride: {step}") + relu(names[0])
        else:
            text += pool(*names, kernel, step, f"pool: {kind} pad: {step_pad}")
    outputs = [f"b{index}" for index in range(len(steps) + 1)]
    rewritten(text, narrow_margins, outputs=outputs, sizes=[(160 + 2 * more, 161 + 2 * more) for more in range(3)])


@pytest.mark.parametrize("text", [SIDES, RESIDUAL, UNPOOLING], ids=["sides", "residual", "mask"])
def test_all_together_without_touching_the_networks_weights(text):
    net = built(text)
    before = [blob.clone() for blob in net.parameters()]
    rewritten(net, optimised, sizes=[(40, 56), (33, 21), (1, 1)])
    assert all(map(torch.equal, before, net.parameters()))


@pytest.mark.parametrize("text", [SIDES, CLASSIFIER], ids=["sides", "fc"])
def test_a_stored_graph_comes_back(text):
    def through_json(graph):
        packed, arrays = pack_graph(graph)
        return unpack_graph(json.loads(json.dumps(packed)), arrays)

    rewritten(text, optimised, through_json, sizes=[(12, 12)])


def test_a_deep_network_needs_no_recursion():
    text = INPUT + conv("b", "data", 4, 1) + relu("b") * 1500
    assert len(optimised(lift(built(text), ["b"])).nodes) == 1500
