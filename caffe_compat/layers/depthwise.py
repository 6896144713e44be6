"""A depthwise convolution for training on a CPU, without the gradients at which oneDNN is ten times too slow.

Those are the filters' for any kernel wider than 3, and in bf16 the input's for any stride.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.jit import compiled
from caffe_compat.layers.base import channels_last
from caffe_compat.schema.geometry import Window


class Depthwise(torch.autograd.Function):
    """It computes in the type of `x`."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        x, context.window = channels_last(x), window
        context.save_for_backward(x, weight)
        blobs = (None if blob is None else blob.to(x.dtype) for blob in (weight, bias))
        return functional.conv2d(x, *blobs, window.stride, window.before, window.dilation, len(weight))  # type: ignore[call-overload, no-any-return, unused-ignore]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), window, gradient = context.saved_tensors, context.window, channels_last(gradients[0])
        for_x, for_weight, for_bias, _ = context.needs_input_grad

        def by_torch(kind: torch.dtype, x: Tensor, which: int) -> Tensor:
            settings = (window.stride, window.before, window.dilation, False, (0, 0), len(weight))
            wanted = [index == which for index in range(3)]
            found = torch.ops.aten.convolution_backward(gradient.to(kind), x, weight.to(kind), None, *settings, wanted)
            return found[which]  # type: ignore[no-any-return]

        kind = x.dtype if window.stride == (1, 1) else torch.float32
        of_x = by_torch(kind, torch.empty_like(x, dtype=kind), 0) if for_x else None
        of_weight = None
        if for_weight:
            of_weight = by_torch(x.dtype, x, 1) if window.kernel == (3, 3) else _filter_gradient(x, gradient, window)
        return of_x, of_weight, gradient.sum((0, 2, 3)) if for_bias else None, None


def _filter_gradient(x: Tensor, gradient: Tensor, window: Window) -> Tensor:
    sums = torch.zeros(*window.kernel, x.shape[1])
    for sample in zip(x.detach(), gradient.detach(), strict=True):
        picture, pull = (each.permute(1, 2, 0).float().contiguous().numpy() for each in sample)
        _correlate(sums.numpy(), picture, pull, window.stride, window.before, window.dilation)
    return sums.permute(2, 0, 1)[:, None]


@compiled
def _correlate(sums: Any, x: Any, gradient: Any, stride: Any, pad: Any, dilation: Any) -> None:
    for row in range(gradient.shape[0]):
        for i in range(sums.shape[0]):
            down = row * stride[0] - pad[0] + i * dilation[0]
            for column in range(gradient.shape[1] if 0 <= down < x.shape[0] else 0):
                for j in range(sums.shape[1]):
                    across = column * stride[1] - pad[1] + j * dilation[1]
                    if 0 <= across < x.shape[1]:
                        for channel in range(x.shape[2]):
                            sums[i, j, channel] += x[down, across, channel] * gradient[row, column, channel]
