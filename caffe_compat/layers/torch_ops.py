"""The graph's operations on torch tensors. Those without an entry here use their own `compute`."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.graph import ops
from caffe_compat.graph.symbols import Symbol, record
from caffe_compat.schema.geometry import Window

# A Tensor, or a Symbol that stands for one.
Value = Any

_FUNCTIONS: dict[type[ops.Op], Callable[..., Any]] = {}


def apply(op: ops.Op, *inputs: Value) -> Value:
    """The operation's output, or a sequence if it has several. Tensors are computed with, and symbols record it."""
    if any(isinstance(each, Symbol) for each in inputs):
        outputs = record(op, *inputs)
        return outputs[0] if len(outputs) == 1 else outputs
    if not torch.compiler.is_compiling():
        op.shapes(*[tuple(each.shape) for each in inputs])
    return run(op, *inputs)


def run(op: ops.Op, *inputs: Tensor) -> Any:
    """As `apply`, for tensors whose shapes are known to suit."""
    if op.precision == "fp32" and op.first_size_input != 0:
        inputs = tuple(x.float() if x.dtype.itemsize < 4 else x for x in inputs)
    function = _FUNCTIONS.get(type(op))
    return function(op, *inputs) if function else op.compute(torch, *inputs)


def _computes[Function: Callable[..., Any]](kind: type[ops.Op]) -> Callable[[Function], Function]:
    def note(function: Function) -> Function:
        _FUNCTIONS[kind] = function
        return function

    return note


@_computes(ops.Conv)
def _convolve(op: ops.Conv, x: Tensor, *addend: Tensor) -> Tensor:
    y = functional.conv2d(x, op.weight, op.bias, op.window.stride, op.window.before, op.window.dilation, op.groups)
    y = y.add_(*addend) if addend else y
    return y.relu_() if op.relu else y


@_computes(ops.Deconv)
def _deconvolve(op: ops.Deconv, x: Tensor) -> Tensor:
    window = op.window
    return functional.conv_transpose2d(
        x, op.weight, op.bias, window.stride, window.before, 0, op.groups, window.dilation
    )


@_computes(ops.Dense)
def _dense(op: ops.Dense, x: Tensor) -> Tensor:
    return functional.linear(x.flatten(op.axis), op.weight, op.bias)


@_computes(ops.Pad)
def _pad(op: ops.Pad, x: Tensor) -> Tensor:
    value = max(op.value, torch.finfo(x.dtype).min)
    return functional.pad(x, (op.before[1], op.after[1], op.before[0], op.after[0]), value=value)


@_computes(ops.Pool)
def _pool(op: ops.Pool, x: Tensor) -> Tensor:
    window = op.window
    if window is None and op.kind == "max":
        # amax would split a tie's gradient.
        return x.flatten(2).max(2).values[..., None, None] if x.requires_grad else x.amax((2, 3), keepdim=True)
    if window is None:
        return x.mean((2, 3), keepdim=True)
    # With a pad, avg_pool2d has a wrong gradient on a channels-last CUDA blob before torch 2.14.
    if _pads_too_wide(window) or (op.kind == "padded mean" and x.requires_grad):
        padded = _pad(ops.Pad(window.before, window.after, -torch.inf if op.kind == "max" else 0), x)
        return _pool(ops.Pool("max" if op.kind == "max" else "mean", Window(window.kernel, window.stride)), padded)
    settings = (window.kernel, window.stride, window.before)
    if op.kind == "max":
        return functional.max_pool2d(x, *settings, ceil_mode=window.after != window.before)
    y = functional.avg_pool2d(x, *settings, window.after != window.before, op.kind == "padded mean")
    height, width = window.positions(x.shape[2:])  # rounding up may go further than `after` does
    return y if window.after == window.before else y[:, :, :height, :width]


@_computes(ops.PoolWithIndices)
def _pool_with_indices(op: ops.PoolWithIndices, x: Tensor) -> tuple[Tensor, Tensor]:
    window = op.window
    if _pads_too_wide(window):
        padded = _pad(ops.Pad(window.before, window.after, -torch.inf), x)
        y, indices = functional.max_pool2d_with_indices(padded, window.kernel, window.stride)
        rows, columns = indices // padded.shape[3], indices % padded.shape[3]
        indices = (rows - window.before[0]) * x.shape[3] + columns - window.before[1]
    else:
        settings = (window.kernel, window.stride, window.before)
        y, indices = functional.max_pool2d_with_indices(x, *settings, ceil_mode=window.after != window.before)
    return y, indices.float()


def _pads_too_wide(window: Window) -> bool:
    return any(2 * pad > kernel for pad, kernel in zip(window.before, window.kernel, strict=True))


@_computes(ops.Unpool)
def _unpool(op: ops.Unpool, x: Tensor, indices: Tensor, *like: Tensor) -> Tensor:
    ((batch, channels, height, width),) = op.shapes(*(each.shape for each in (x, indices, *like)))
    if x.is_contiguous():
        y = x.new_zeros(batch, channels, height * width).scatter_(2, indices.long().flatten(2), x.flatten(2))
        return y.reshape(batch, channels, height, width)
    # Stay channels-last, or the next convolution would have to convert.
    indices, x = (blob.permute(0, 2, 3, 1).flatten(1, 2) for blob in (indices.long(), x))
    y = x.new_zeros(batch, height * width, channels).scatter_(1, indices, x)
    return y.reshape(batch, height, width, channels).permute(0, 3, 1, 2)


@_computes(ops.Resize)
def _resize(op: ops.Resize, x: Tensor, *like: Tensor) -> Tensor:
    if op.rule and op.method == "nearest":
        return functional.interpolate(x, scale_factor=tuple(map(float, op.rule.zoom)))
    size = op.shapes(*(each.shape for each in (x, *like)))[0][2:]
    return functional.interpolate(x, size, mode="bilinear", align_corners=True).to(x.dtype)  # autocast widens


@_computes(ops.Upsample)
def _upsample(op: ops.Upsample, x: Tensor) -> Tensor:
    # torch can also line up the first pixels, but only if it lines up the last ones: so one more is added, and cut off.
    more = int(not op.centred)
    height, width = op.shapes(x.shape)[0][2:]
    padded = functional.pad(x, (1, 1 + more, 1, 1 + more))
    size = (height + more, width + more)
    enlarged: Tensor = functional.interpolate(padded, size, mode="bilinear", align_corners=not op.centred)
    return enlarged[:, :, :height, :width]


@_computes(ops.DepthToSpace)
def _depth_to_space(op: ops.DepthToSpace, x: Tensor) -> Tensor:
    return functional.pixel_shuffle(x, op.factor)


@_computes(ops.RepeatLines)
def _repeat_lines(op: ops.RepeatLines, x: Tensor) -> Tensor:
    def sources(size: int) -> Tensor:
        lines = torch.arange(size + 2 * op.count, device=x.device)
        far = size - 1 - op.depth + op.count
        return lines - (lines - op.depth).clamp(0, op.count) - (lines - far).clamp(0, op.count)

    return x.permute(0, 2, 3, 1)[:, sources(x.shape[2])[:, None], sources(x.shape[3])].permute(0, 3, 1, 2)


@_computes(ops.Affine)
def _affine(op: ops.Affine, x: Tensor) -> Tensor:
    # float32 weights would widen a bf16 blob.
    scale, *shift = (ops.per_channel(each.to(x.dtype), x.ndim) for each in (op.scale, op.shift) if each is not None)
    return torch.addcmul(shift[0], x, scale) if shift else x + scale if op.scale is None else x * scale


@_computes(ops.Relu)
def _relu(op: ops.Relu, x: Tensor) -> Tensor:
    return functional.leaky_relu(x, op.negative_slope) if op.negative_slope else x.relu()


@_computes(ops.PRelu)
def _prelu(op: ops.PRelu, x: Tensor) -> Tensor:
    return functional.prelu(x, op.slopes.reshape(-1).to(x.dtype))


class _Clipped(torch.autograd.Function):
    """Caffe passes the gradient at the bounds too, which newer torch does not."""

    @staticmethod
    def forward(context: Any, x: Tensor, low: float | None, high: float | None) -> Tensor:
        context.save_for_backward(x)
        bounds = torch.tensor([-math.inf if low is None else low, math.inf if high is None else high], dtype=x.dtype)
        context.just_outside = bounds.nextafter(bounds.new_tensor([-math.inf, math.inf])).tolist()
        return x.clamp(low, high)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.aten.hardtanh_backward(gradient, *context.saved_tensors, *context.just_outside), None, None


@_computes(ops.Clip)
def _clip(op: ops.Clip, x: Tensor) -> Any:
    return _Clipped.apply(x, op.low, op.high) if x.requires_grad else x.clamp(op.low, op.high)  # type: ignore[no-untyped-call, unused-ignore]


@_computes(ops.Sigmoid)
def _sigmoid(op: ops.Sigmoid, x: Tensor) -> Tensor:
    return x.sigmoid()


@_computes(ops.Softmax)
def _softmax(op: ops.Softmax, x: Tensor) -> Tensor:
    return x.softmax(op.axis)


@_computes(ops.Combine)
def _combine(op: ops.Combine, *inputs: Tensor) -> Any:
    if op.kind == "max" and any(x.requires_grad for x in inputs):  # maximum would split a tie's gradient
        return reduce(lambda best, x: torch.where(x > best, x, best), inputs)
    return op.compute(torch, *inputs)


@_computes(ops.LRN)
def _lrn(op: ops.LRN, x: Tensor) -> Tensor:
    reach = (op.size // 2, 0)
    mean = _pool(ops.Pool("padded mean", Window((op.size, 1), (1, 1), reach, reach)), x.square().flatten(2)[:, None])
    scale = op.k + op.alpha * mean.reshape(x.shape)
    if op.beta == 0.75:  # nearly always, and roots are several times quicker than a power
        root = scale.sqrt()
        return x / (root * root.sqrt())
    return x * scale.pow(-op.beta)


@_computes(ops.Gelu)
def _gelu(op: ops.Gelu, x: Tensor) -> Tensor:
    y: Tensor = functional.gelu(x)
    return y


@_computes(ops.LayerNorm)
def _layer_norm(op: ops.LayerNorm, x: Tensor) -> Tensor:
    return functional.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2], op.scale, op.shift, op.eps).permute(0, 3, 1, 2)


@_computes(ops.Attention)
def _attend(op: ops.Attention, queries: Tensor, memory: Tensor) -> Tensor:
    (down, across), (tall, wide) = op.windows(memory.shape[2:])
    batch, channels, height, width = queries.shape

    def in_windows(x: Tensor, rows: int, columns: int) -> Tensor:
        x = functional.pad(x.permute(0, 2, 3, 1), (0, 0, 0, across * columns - x.shape[3], 0, down * rows - x.shape[2]))
        x = x.reshape(batch, down, rows, across, columns, -1).transpose(2, 3)
        return x.reshape(batch * down * across, rows * columns, -1, channels // op.heads).transpose(1, 2)

    rows, columns = tall // op.query_stride, wide // op.query_stride
    keys, values = in_windows(memory, tall, wide).chunk(2, 1)
    y = functional.scaled_dot_product_attention(in_windows(queries, rows, columns), keys, values).transpose(1, 2)
    y = y.reshape(batch, down, across, rows, columns, channels).transpose(2, 3)
    return y.reshape(batch, down * rows, across * columns, channels)[:, :height, :width].permute(0, 3, 1, 2)


@_computes(ops.NonMaxSuppression)
def _suppress(op: ops.NonMaxSuppression, *inputs: Tensor) -> Tensor:
    return torch.from_numpy(op.compute(np, *(x.detach().cpu().numpy() for x in inputs))).to(inputs[0].device)


@_computes(ops.RegionMax)
def _region_max(op: ops.RegionMax, x: Tensor, *bounds: Tensor) -> Any:
    return op.compute(torch, x, *(each.detach() for each in bounds))


def as_tuple(tops: Value | Sequence[Value]) -> tuple[Value, ...]:
    return (tops,) if isinstance(tops, Tensor | Symbol) else tuple(tops)
