import pytest
import torch

from caffe_compat.graph.passes import optimised
from caffe_compat.lowering import lower
from tests.graph.rewriting import INPUT, rewritten
from tests.networks import (
    RESIDUAL,
    SIDES,
    UNPOOLING,
    built,
    conv,
    relu,
)


@pytest.mark.parametrize("text", [SIDES, RESIDUAL, UNPOOLING], ids=["sides", "residual", "mask"])
def test_all_together_without_touching_the_networks_weights(text):
    net = built(text)
    before = [blob.clone() for blob in net.parameters()]
    rewritten(net, optimised, sizes=[(40, 56), (33, 21), (1, 1)])
    assert all(map(torch.equal, before, net.parameters(), strict=True))


def test_a_deep_network_needs_no_recursion():
    text = INPUT + conv("b", "data", 4, 1) + relu("b") * 1500
    assert len(optimised(lower(built(text), ["b"])).nodes) == 1500
