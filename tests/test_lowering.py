import pytest

from tests.graph.rewriting import INPUT, kinds, rewritten
from tests.networks import (
    SIDES,
    data,
    layer,
    pool,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (layer("Dropout", "y", "data") + layer("Split", "a b", "y"), ""),
        (
            layer("PReLU", "y", "data") + layer("ReLU", "z", "y", settings="relu_param { negative_slope: 3 }"),
            "PRelu Relu",
        ),
        (layer("Power", "y", "data", settings="power_param { scale: 2 shift: -1 }"), "Affine Affine"),
        (layer("Power", "y", "data", settings="power_param { power: 2 }"), "Power"),
        (
            layer("BatchNorm", "y", "data", settings="batch_norm_param { use_global_stats: false }"),
            "Reduce Arithmetic Power Reduce Arithmetic Affine Function Arithmetic",
        ),
        (layer("Scale", "y", "data", settings="scale_param { axis: 1 num_axes: 0 }"), "Affine"),
        (layer("Eltwise", "y", "data", "data", settings="eltwise_param { coeff: [1, -3] }"), "Affine Combine"),
        (
            layer("Slice", "a b", "data") + layer("MaxSelection", "y", "a", "b"),
            "Split Combine Slice Slice Combine",
        ),
        (
            layer("TanH", "a", "data") + layer("Permute", "b", "a") + layer("Flatten", "y", "b"),
            "Function Transpose Reshape",
        ),
        (layer("MVN", "y", "data"), "Opaque"),
        (pool("y", "data", 1, 2), "Pool Pad Pool Pad Crop"),
        (pool("y", "data", 3, 2, "pad: 1 pool: AVE"), "Pad Pool"),
        (pool("y", "data", 3, 1, "pad: 2 pool: AVE") + pool("z", "y", 3, 2, "pad: 2"), "Pool Pool"),
    ],
)
def test_lowering_keeps_each_layers_meaning(text, expected):
    assert kinds(rewritten(INPUT + text)) == expected


def test_a_scale_along_rows_is_not_taken_for_one_along_channels():
    text = data(1, 2, 2, 2) + layer("Scale", "y", "data", settings="scale_param { axis: 2 }")
    assert kinds(rewritten(text, sizes=[(2, 2)])) == "Constant Align Arithmetic"


def test_only_what_the_output_needs_is_kept():
    assert kinds(rewritten(SIDES, outputs=["k1"])) == "Conv Relu Conv Relu Conv Crop"
