from hypothesis import given
from hypothesis import strategies as st

from caffe_compat.graph.passes.subpixel import convolve_subpixels
from caffe_compat.graph.passes.trims import merge_trims
from tests.graph.rewriting import INPUT, kinds, rewritten
from tests.networks import (
    deconv,
)


@given(st.integers(1, 7), st.integers(1, 4), st.integers(0, 2), st.sampled_from([1, 2]))
def test_deconvolutions_become_convolutions(kernel, stride, pad, groups):
    text = INPUT + deconv("y", "data", 6, kernel, stride, pad, f"group: {groups}")
    assert ("Deconv" in kinds(rewritten(text, convolve_subpixels, merge_trims))) == (stride > kernel)


def test_a_dilated_deconvolution_stays():
    assert kinds(rewritten(INPUT + deconv("y", "data", 2, 3, 2, more="dilation: 2"), convolve_subpixels)) == "Deconv"
