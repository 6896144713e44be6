from caffe_compat.graph.passes.bilinear import upsample_bilinear
from caffe_compat.graph.passes.side_outputs import merge_side_outputs
from tests.graph.rewriting import INPUT, kinds, rewritten
from tests.networks import (
    SIDES,
    bilinear,
    conv,
)


def test_side_outputs_absorb_the_fusing_convolution():
    before = rewritten(SIDES, upsample_bilinear)
    after = rewritten(SIDES, upsample_bilinear, merge_side_outputs)
    assert "Concat" not in kinds(after)
    assert kinds(after).split().count("Conv") == kinds(before).split().count("Conv") - 1


def test_side_outputs_that_are_asked_for_keep_their_values():
    assert "Concat" not in kinds(rewritten(SIDES, upsample_bilinear, merge_side_outputs, outputs=["k2", "edges"]))


def test_a_mix_that_adds_channels_stays_after_the_enlargement():
    text = INPUT + bilinear("up", "data", 4, 2) + conv("y", "up", 8, 1)
    assert kinds(rewritten(text, upsample_bilinear, merge_side_outputs)) == "Upsample Trim Conv"
