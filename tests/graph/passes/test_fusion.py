import pytest

from caffe_compat.graph.passes.fusion import fuse_into_convolutions
from tests.graph.rewriting import INPUT, kinds, rewritten
from tests.networks import (
    conv,
    layer,
    relu,
)


@pytest.mark.parametrize(
    ("text", "outputs", "expected"),
    [
        (layer("Eltwise", "y", "data", "a") + relu("y"), None, "Conv"),
        (relu("a") + layer("Eltwise", "y", "data", "a"), None, "Conv Combine"),
        (layer("Eltwise", "y", "a", "a"), None, "Conv Combine"),
        (layer("ReLU", "y", "a"), ["a", "y"], "Conv Relu"),
        (layer("ReLU", "y", "a", settings="relu_param { negative_slope: 0.1 }"), None, "Conv Relu"),
    ],
)
def test_fusion(text, outputs, expected):
    assert kinds(rewritten(INPUT + conv("a", "data", 4) + text, fuse_into_convolutions, outputs=outputs)) == expected
