import pytest

from caffe_compat.graph.passes.affine import fold_affine
from tests.graph.rewriting import INPUT, kinds, rewritten
from tests.networks import (
    conv,
    deconv,
    layer,
    norm,
    relu,
)


@pytest.mark.parametrize(
    ("text", "outputs", "expected"),
    [
        (conv("a", "data", 6, more="group: 2") + norm("a"), None, "Conv"),
        (deconv("a", "data", 6, 3, 2, 1, "group: 2") + norm("a"), None, "Deconv Trim"),
        (norm("data") + conv("a", "data", 6, pad=0), None, "Conv"),
        (norm("data") + conv("a", "data", 6, pad=1), None, "Affine Conv"),
        (conv("a", "data", 6) + layer("Bias", "b", "a"), ["a", "b"], "Conv Affine"),
        (conv("a", "data", 6) + relu("a") + norm("a"), None, "Conv Relu Affine"),
    ],
)
def test_fold_affine(text, outputs, expected):
    assert kinds(rewritten(INPUT + text, fold_affine, outputs=outputs)) == expected
