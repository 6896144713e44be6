import pytest

from caffe_compat.graph.passes.projections import merge_projections
from tests.graph.rewriting import INPUT, kinds, rewritten
from tests.networks import conv, relu


@pytest.mark.parametrize(
    ("first", "outputs", "expected"),
    [
        (conv("a", "data", 9, 1), None, "Conv"),
        (conv("a", "data", 9, 1), ["a", "y"], "Conv Conv"),
        (conv("a", "data", 1, 1), None, "Conv Conv"),
        (conv("a", "data", 9, 1, pad=1), None, "Conv Conv"),
        (conv("a", "data", 9, 1) + relu("a"), None, "Conv Relu Conv"),
    ],
)
def test_merge_projections(first, outputs, expected):
    assert kinds(rewritten(INPUT + first + conv("y", "a", 5, 1), merge_projections, outputs=outputs)) == expected
