"""Training convolutions of large maps on the native back end's kernels, in Winograd's form.

oneDNN is slow there, above all at the gradient of the filters.
"""

import math
from dataclasses import replace
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from caffe_compat.backends.native.compiling import Target
from caffe_compat.backends.native.filter_gradient import filter_gradient
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.openmp import EagerPlan, has_openmp
from caffe_compat.backends.native.products import Ending
from caffe_compat.backends.native.suitability import machine_obstacle
from caffe_compat.backends.native.winograd import WinogradConvolution
from caffe_compat.backends.native.winograd_forms import Form, best_form
from caffe_compat.graph import ops
from caffe_compat.schema.geometry import Window

# Inputs times outputs. With fewer the transforms cost all that is saved, and more sums than these leave the cache.
_CHANNEL_PAIRS = range(16 * 32, 128 * 128 + 1)
_FEWEST_CHANNELS = 16
# The filters are transformed anew for each step, which takes so many pixels for each channel to pay.
_PIXELS_PER_CHANNEL = 48
# Each thread has sums of its own for all the filters.
_MOST_THREADS = 16


def convolve(op: ops.Conv, x: Tensor) -> Tensor | None:
    """For a float32 bottom that fits the filters, in one group. None where torch is as quick."""
    channels, size = op.weight.shape[:2], op.window.positions(x.shape[2:])
    if op.window.stride != (1, 1) or min(_turned(op.window).before) < 0 or min(size) < 1:
        return None
    if math.prod(channels) not in _CHANNEL_PAIRS or min(channels) < _FEWEST_CHANNELS:
        return None
    if len(x) * math.prod(size) < _PIXELS_PER_CHANNEL * min(channels):
        return None
    if not (best_form(op) and best_form(replace(op, weight=op.weight.transpose(0, 1))) and _target()):
        return None
    return cast(Tensor, _Convolution.apply(x, op.weight, op.bias, op.window))  # type: ignore[no-untyped-call, unused-ignore]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, window: Window) -> Tensor:
        context.window, x = window, x.contiguous(memory_format=torch.channels_last)
        context.save_for_backward(x, weight)
        return _filtered(x, _conv(weight.detach().numpy(), window, bias))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The input's gradient is a convolution with the turned filters."""
        (x, weight), (for_x, for_weight, for_bias, _) = context.saved_tensors, context.needs_input_grad
        conv, gradient = (
            _conv(weight.detach().numpy(), context.window),
            gradient.contiguous(memory_format=torch.channels_last),
        )
        turned = _conv(conv.weight.swapaxes(0, 1)[:, :, ::-1, ::-1], _turned(conv.window))
        return (
            _filtered(gradient, turned) if for_x else None,
            _filter_gradient(conv, x, gradient) if for_weight else None,
            gradient.sum((0, 2, 3)) if for_bias else None,
            None,
        )


def _conv(weight: Floats, window: Window, bias: Tensor | None = None) -> ops.Conv:
    return ops.Conv(weight, np.zeros(len(weight), np.float32) if bias is None else bias.detach().numpy(), window)


def _turned(window: Window) -> Window:
    pads = tuple(extent - 1 - pad for extent, pad in zip(window.extent, window.before, strict=True))
    return replace(window, before=pads, after=pads)


def _pixels(blob: Tensor) -> Floats:
    return blob.detach().permute(0, 2, 3, 1).numpy()


def _filtered(x: Tensor, conv: ops.Conv) -> Tensor:
    y = torch.empty(len(x), conv.outputs, *conv.window.positions(x.shape[2:]), memory_format=torch.channels_last)
    plan = _plan()
    WinogradConvolution(conv, cast(Form, best_form(conv)), Ending(), plan.target, False)(plan, _pixels(y), _pixels(x))
    return y


def _filter_gradient(conv: ops.Conv, x: Tensor, gradient: Tensor) -> Tensor:
    return torch.from_numpy(filter_gradient(_plan(), conv, cast(Form, best_form(conv)), _pixels(x), _pixels(gradient)))


@cache
def _target() -> Target | None:
    return None if machine_obstacle() or not has_openmp() else Target.here()


def _plan() -> EagerPlan:
    return EagerPlan(cast(Target, _target()), min(torch.get_num_threads(), _MOST_THREADS))
