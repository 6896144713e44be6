"""The convolutions that train on a CPU, against torch's own."""

import pytest
import torch
from torch.nn import functional

from caffe_compat.graph import ops
from caffe_compat.layers import cpu_convolution
from caffe_compat.schema.geometry import Window


@pytest.mark.parametrize(
    ("shape", "filters", "pad"),
    [((2, 128, 31, 35), (144, 128, 3, 3), 1), ((2, 3, 9, 8), (5, 3, 3, 3), 4), ((2, 6, 5, 7), (1, 6, 1, 1), 0)],
)
@pytest.mark.parametrize(("lower", "tolerance"), [(False, 1e-5), (True, 0.04)])
def test_quick_convolutions_and_their_gradients(shape, filters, pad, lower, tolerance):
    torch.manual_seed(0)
    blobs = [torch.randn(size, requires_grad=size != (2, 3, 9, 8)) for size in (shape, filters, filters[:1])]
    expected = functional.conv2d(*(blob.double() for blob in blobs), padding=pad)
    with torch.autocast("cpu", enabled=lower):
        got = cpu_convolution.apply(
            ops.Conv(*blobs[1:], Window(tuple(blobs[1].shape[2:]), (1, 1), (pad, pad), (pad, pad))), blobs[0]
        )
    assert "Convolution" not in got.grad_fn.name()
    pull, learning = torch.randn(got.shape) + 0.1, [blob for blob in blobs if blob.requires_grad]
    ours, torchs = ([y, *torch.autograd.grad(y, learning, pull.to(y.dtype))] for y in (got, expected))
    for one, other in zip(ours, torchs, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


@pytest.mark.parametrize(
    "window",
    [
        Window((5, 5), (1, 1), (2, 2), (2, 2)),
        Window((3, 3), (2, 2), (1, 1), (1, 1)),
        Window((2, 4), (3, 1), (0, 5), (0, 5), (2, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("lower", "tolerance"), [(False, 1e-5), (True, 0.01)])
def test_depthwise_convolutions_and_their_gradients(window, lower, tolerance):
    torch.manual_seed(0)
    blobs = [torch.randn(size, requires_grad=True) for size in ((3, 19, 9, 8), (19, 1, *window.kernel), (19,))]
    expected = functional.conv2d(*(blob.double() for blob in blobs), window.stride, window.before, window.dilation, 19)
    with torch.autocast("cpu", enabled=lower):
        got = cpu_convolution.apply(ops.Conv(*blobs[1:], window, 19), blobs[0])
    pull = torch.randn(got.shape) + 0.1
    ours, torchs = ([y, *torch.autograd.grad(y, blobs, pull.to(y.dtype))] for y in (got, expected))
    for one, other in zip(ours, torchs, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


def test_a_grouped_deconvolutions_gradients_stay_float32_in_fast():
    ours, torchs = ops.Deconv, functional.conv_transpose2d
    torch.manual_seed(0)
    x, filters = torch.randn(2, 4, 9, 8), torch.randn(4, 1, 5, 5, requires_grad=True)
    settings = {"stride": (2, 2), "padding": (2, 2), "dilation": (1, 1), "groups": 4}
    with torch.autocast("cpu"):
        y = cpu_convolution.apply(ours(filters, None, Window((5, 5), (2, 2), (2, 2), (2, 2)), 4), x)
    assert y.dtype == torch.bfloat16
    gradients = (torch.autograd.grad(each.sum(), filters) for each in (y, torchs(x, filters, **settings)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
