"""What the detectors' layers share. A box is (left, top, right, bottom) on a blob's last axis."""

import numpy as np
import torch
from torch import Tensor

from caffe_compat.graph import ops
from caffe_compat.layers.base import Layer
from caffe_compat.layers.shaping import reshaped
from caffe_compat.layers.torch_ops import Value, apply


def add_constants(layer: Layer, **tensors: Tensor) -> None:
    """They follow the layer to its device, and stay out of weight files."""
    for name, tensor in tensors.items():
        layer.register_buffer(name, tensor.float(), persistent=False)


def just_below(threshold: float) -> float:
    """What is above this is at least `threshold`."""
    return float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))


def columns(x: Value, start: int, stop: int) -> Value:
    return apply(ops.Slice(x.ndim - 1, start, stop), x)


def halves(boxes: Value) -> tuple[Value, Value]:
    return columns(boxes, 0, 2), columns(boxes, 2, 4)


def boxes_around(centres: Value, sizes: Value) -> Value:
    half = sizes * 0.5
    return apply(ops.Concat(centres.ndim - 1), centres - half, centres + half)


def moved_boxes(centres: Value, sizes: Value, offsets: Value) -> Value:
    """The offsets are a shift in units of the size, and the logarithm of a factor for the size."""
    shift, growth = halves(offsets)
    return boxes_around(centres + shift * sizes, apply(ops.Function("exp"), growth) * sizes)


def clamped(x: Value, highest: Value) -> Value:
    """From 0 to `highest`, which broadcasts."""
    x = apply(ops.Clip(0, torch.finfo(torch.float32).max), x)
    over = apply(ops.Step(0), x - highest)
    return x * (over * -1 + 1) + over * apply(ops.Relu(), highest)


def map_size(x: Value) -> Value:
    """(width, height)."""
    return apply(ops.Concat(0), apply(ops.Length(3), x), apply(ops.Length(2), x))


def pixel_places(x: Value) -> Value:
    """Each pixel's (column, row), as (H * W, 1, 2)."""
    across, down = reshaped(apply(ops.Range(3), x), 1, -1, 1), reshaped(apply(ops.Range(2), x), -1, 1, 1)
    return reshaped(apply(ops.Concat(2), across + down * 0, across * 0 + down), -1, 1, 2)


def by_anchor(x: Value, anchors: int, values: int) -> Value:
    """(N, anchors * values, H, W) as (N, H * W, anchors, values)."""
    return apply(ops.Transpose((0, 3, 1, 2)), apply(ops.Reshape((anchors, values), 1, 2), reshaped(x, 0, 0, -1)))
