import pytest

from caffe_compat.graph.passes.bilinear import upsample_bilinear
from caffe_compat.graph.passes.fusion import fuse_into_convolutions
from caffe_compat.graph.passes.references import crop_like_earlier
from caffe_compat.graph.passes.trims import merge_trims
from tests.graph.rewriting import INPUT, kinds, rewritten
from tests.networks import (
    bilinear,
    conv,
    layer,
)


@pytest.mark.parametrize(("pad", "expected"), [(1, "Upsample Crop Conv"), (0, "Conv Upsample Crop Combine")])
def test_being_a_crops_reference_does_not_keep_a_convolution_from_fusing(pad, expected):
    text = conv("a", "data", 4, 3, pad) + bilinear("up", "data", 4, 2) + layer("Crop", "cut", "up", "a")
    rewrites = (upsample_bilinear, merge_trims, crop_like_earlier, fuse_into_convolutions)
    assert kinds(rewritten(INPUT + text + layer("Eltwise", "y", "a", "cut"), *rewrites)) == expected
