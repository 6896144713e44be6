import pytest
import torch

from caffe_compat.graph.passes.bilinear import upsample_bilinear
from caffe_compat.graph.passes.trims import merge_trims
from tests.graph.rewriting import INPUT, kinds, rewritten
from tests.networks import (
    bilinear,
    built,
    deconv,
)


@pytest.mark.parametrize(("factor", "kernel", "pad"), [(2, 4, 0), (2, 4, 1), (2, 3, 0), (4, 7, 2), (8, 16, 4)])
def test_bilinear_deconvolutions_become_enlargements(factor, kernel, pad):
    net = built(INPUT + bilinear("y", "data", 4, factor, pad, kernel))
    net.steps[-1].layer.blobs[0].detach()[1] *= -2
    graph = rewritten(net, upsample_bilinear, merge_trims, sizes=[(12, 14), (1, 1)])
    assert kinds(graph) == "Affine Upsample Trim"


def test_a_dense_deconvolution_is_an_enlargement_only_while_it_is_diagonal():
    net = built(INPUT + deconv("y", "data", 4, 4, 2))
    weight, taps = net.steps[-1].layer.blobs[0].detach(), torch.tensor([0.25, 0.75, 0.75, 0.25])
    weight.copy_(torch.eye(4)[:, :, None, None] * torch.outer(taps, taps))
    assert kinds(rewritten(net, upsample_bilinear)) == "Upsample Trim Affine"
    weight[0, 1, 2, 2] = 1e-3
    assert kinds(rewritten(net, upsample_bilinear)) == "Deconv"
    weight[0, 1, 2, 2], weight[0, 0, 2, 2] = 0, 0.5626
    assert kinds(rewritten(net, upsample_bilinear)) == "Deconv"
