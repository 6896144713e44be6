"""Training on our own kernels, against torch's convolution in float64."""

import pytest
import torch
from torch.nn import functional

from caffe_compat.backends.native.suitability import machine_obstacle
from caffe_compat.graph import ops
from caffe_compat.layers import cpu_convolution
from caffe_compat.schema.geometry import Window
from caffe_compat.training.native_convolution import convolve

pytestmark = pytest.mark.skipif(bool(machine_obstacle()), reason="needs the native back end")


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def convolved(blobs, pads, dilation=1, stride=1):
    x, weight, bias = blobs
    window = Window(tuple(weight.shape[2:]), (stride, stride), pads, pads, (dilation, dilation))
    return cpu_convolution.apply(ops.Conv(weight, bias, window), x, convolve)


@pytest.mark.parametrize(
    ("shape", "filters", "pads", "dilation"),
    [
        ((3, 32, 29, 34), (48, 32, 3, 3), (1, 1), 1),
        ((2, 19, 41, 37), (37, 19, 3, 3), (0, 2), 1),
        ((1, 32, 50, 47), (16, 32, 3, 3), (3, 3), 3),
        ((1, 16, 45, 44), (32, 16, 7, 7), (3, 3), 1),
        ((1, 16, 45, 44), (32, 16, 5, 4), (2, 1), 1),
    ],
)
@pytest.mark.usefixtures("threads")
def test_the_result_and_all_gradients(shape, filters, pads, dilation):
    torch.manual_seed(0)
    blobs = [torch.randn(size, requires_grad=True) for size in (shape, filters, filters[:1])]
    expected = functional.conv2d(*(blob.double() for blob in blobs), padding=pads, dilation=dilation)
    got, again = (convolved(blobs, pads, dilation) for _ in range(2))
    assert got.grad_fn.name() == "_ConvolutionBackward"
    pull = torch.randn(got.shape) + 0.1
    results = ([y, *torch.autograd.grad(y, blobs, pull.to(y.dtype))] for y in (got, again, expected))
    for one, repeated, other in zip(*results, strict=True):
        assert (one - other).norm() <= 1e-5 * other.norm()
        assert torch.equal(one, repeated)


@pytest.mark.parametrize(("pad", "stride"), [(5, 1), (1, 2)])
def test_wide_pads_and_strides_are_left_to_torch(pad, stride):
    blobs = [torch.randn(size, requires_grad=True) for size in ((1, 32, 90, 90), (32, 32, 3, 3), (32,))]
    torch.testing.assert_close(convolved(blobs, (pad, pad), stride=stride), functional.conv2d(*blobs, stride, pad))
