from caffe_compat.graph.passes.trims import merge_trims
from tests.graph.rewriting import INPUT, kinds, rewritten
from tests.networks import (
    deconv,
    layer,
)


def test_a_trim_joins_the_crop_after_it():
    text = (
        INPUT
        + deconv("y", "data", 4, 3, 2, 1)
        + layer("Crop", "z", "y", "data", settings="crop_param { offset: [1, 2] }")
    )
    assert kinds(rewritten(text, merge_trims)) == "Deconv Crop"
