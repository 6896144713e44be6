"""Kernels that treat each pixel by itself, and those that only move pixels."""

from typing import Any, NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import compiled
from caffe_compat.backends.native.fusing import Elementwise
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.plan import Plan, copy_picture, place_of
from caffe_compat.backends.native.products import activated
from caffe_compat.backends.native.simd import LINE, Array, Code, Number, Picture, Pixels, Value
from caffe_compat.graph import ops

_COPY = Elementwise(None, None)
_COMBINERS = {"sum": Value.__add__, "product": Value.__mul__, "max": Value.at_least}


class _Job(NamedTuple):
    """A task is one row."""

    result: Picture
    source: Picture
    other: Picture
    # Rows of `stride` words: each channel's scale, shift and slope.
    weights: Array
    stride: Number


def elementwise(op: Elementwise, plan: Plan, result: Floats, *inputs: Floats) -> None:
    pictures, (rows, columns, channels) = [result, *map(plan.channels_last, inputs)], result.shape
    first, then, weights = op.first, op.activation, np.zeros((3, channels), np.float32)
    if isinstance(first, ops.Affine):
        weights[0], weights[1] = first.scale, first.shift
    if isinstance(then, ops.PRelu):
        weights[2] = then.slopes
    # Few channels would leave lanes empty, so a row without gaps counts as one pixel.
    if channels % plan.target.lanes and all(each.strides[1] == 4 * channels for each in pictures):
        pictures = [each.reshape(rows, 1, -1) for each in pictures]
        weights, channels = np.tile(weights, columns), columns * channels
    kind = first.kind if isinstance(first, ops.Combine) else first and "affine"
    ragged = channels % plan.target.lanes != 0
    kernel = compiled(_map, plan.target, kind, "slopes" if isinstance(then, ops.PRelu) else then, ragged)
    weights = np.pad(weights, ((0, 0), (0, LINE)))
    plan.launch(kernel, rows, _Job(pictures[0], pictures[1], pictures[-1], weights, weights.shape[1]))


def copy(plan: Plan, result: Floats, x: Floats) -> None:
    if x.strides[2] == result.strides[2] == 4 or x.shape[2] == 1:
        elementwise(_COPY, plan, result, x)
    else:
        plan.on_host(copy_picture, result, x)


def in_even_steps(plan: Plan, x: Floats) -> Floats:
    """A picture whose pixels all lie the same distance apart, from one row to the next too. It may be itself."""
    x = plan.channels_last(x)
    if len(x) == 1 or x.strides[0] == x.shape[1] * x.strides[1]:
        return x
    copy(plan, result := plan.arena.empty(*x.shape), x)
    return result


def without_gaps(plan: Plan, x: Floats) -> Floats:
    """A channels-last picture with nothing between the pixels of a row. It may be itself."""
    if x.strides[1] == 4 * x.shape[2]:
        return x
    copy(plan, result := plan.arena.empty(*x.shape), x)
    return result


def depth_to_space(factor: int, plan: Plan, result: Floats, x: Floats) -> None:
    """The channels of `x` are in the order sub-row, sub-column, channel."""
    x, (rows, columns, channels) = plan.channels_last(x), x.shape
    together = factor if result.strides[1] == 4 * result.shape[2] else 1
    width = channels // factor**2 * together
    for row, column in np.ndindex(factor, factor // together):
        target = result[row::factor].reshape(rows, columns, -1) if together > 1 else result[row::factor, column::factor]
        copy(plan, target, x[:, :, (row * factor // together + column) * width :][:, :, :width])


def _map(code: Code, job: _Job, kind: str | None, activation: Any, ragged: bool) -> None:
    with code.loop(job.result.columns) as column:
        result, source, other = (each.at(code.task, column.index) for each in (job.result, job.source, job.other))
        with code.loop(job.result.channels, step=code.lanes) as channel:
            count, weights = job.result.channels - channel.index if ragged else None, job.weights + channel.index
            y = code.load(source + channel.index, count)
            if kind == "affine":
                y = y * code.load(weights) + code.load(weights + job.stride)
            elif kind:
                y = _COMBINERS[kind](y, code.load(other + channel.index, count))
            if activation == "slopes":
                y = (y < 0).choose(y * code.load(weights + job.stride * 2), y)
            else:
                y = activated(code, activation, y)
            code.store(result + channel.index, y, count)


class _PadJob(NamedTuple):
    result: Picture
    source: Picture
    top: Number
    left: Number
    zeros: Array


def padded(plan: Plan, x: Floats, pads: tuple[int, ...]) -> Floats:
    """With zeros on both sides. A network's input may have them already, and may lie in planes."""
    (top, left), (rows, columns, channels) = pads, x.shape
    if not top and not left:
        return x
    whole = plan.margins.get(place_of(x))
    if whole is not None and (margin := (len(whole) - rows) // 2) >= max(pads):
        return whole[margin - top : margin + rows + top, margin - left : margin + columns + left]
    result = plan.arena.empty(rows + 2 * top, columns + 2 * left, channels)
    job = _PadJob(result, plan.channels_last(x), top, left, np.zeros(channels, np.float32))
    plan.launch(compiled(_pad, plan.target, channels % plan.target.lanes != 0), len(result), job)
    return result


def _pad(code: Code, job: _PadJob, ragged: bool) -> None:
    row, source = code.task - job.top, job.source
    with code.loop(job.result.columns) as column:
        inside = row.within(source.rows) & (column.index - job.left).within(source.columns)
        pixel = inside.choose(source.at(row, column.index - job.left), job.zeros)
        with code.loop(source.channels, step=code.lanes) as channel:
            count = source.channels - channel.index if ragged else None
            found = code.load(pixel + channel.index, count)
            code.store(job.result.at(code.task, column.index) + channel.index, found, count)


class _NormJob(NamedTuple):
    result: Picture
    source: Picture


def local_response_norm(op: ops.LRN, plan: Plan, result: Floats, x: Floats) -> None:
    """For a `beta` of 0.5 or 0.75."""
    kernel = compiled(_normalise, plan.target, op, x.shape[2] % plan.target.lanes != 0)
    plan.launch(kernel, len(x), _NormJob(result, plan.channels_last(x)))


def _normalise(code: Code, job: _NormJob, op: ops.LRN, ragged: bool) -> None:
    """Squares go to scratch memory a pixel ahead of their use, as a load across two fresh stores would stall."""
    picture: Pixels = job.source
    channels, columns, margin = picture.channels, picture.columns, op.size + -op.size % LINE

    def squares(column: Value) -> Value:
        return code.scratch + ((channels + 2 * (margin + LINE)) * (column % 2) + margin)

    with code.loop(columns + 1) as column:
        source, own = job.source.at(code.task, column.index.at_most(columns - 1)), squares(column.index)
        for word in range(0, margin, code.lanes):
            code.store(own + (word - margin), code.splat(0))
            code.store(own + (channels + word), code.splat(0))
        with code.loop(channels, step=code.lanes) as channel:
            x = code.load(source + channel.index, channels - channel.index if ragged else None)
            code.store(own + channel.index, x * x)
        earlier = column.index - 1
        with code.only_if(column.index > 0), code.loop(channels, step=code.lanes) as channel:
            first, count = squares(earlier) + (channel.index - (op.size - 1) // 2), channels - channel.index
            total = code.load(first)
            for index in range(1, op.size):
                total += code.load(first + index)
            root = code.root(total * (op.alpha / op.size) + op.k)
            x = code.load(job.source.at(code.task, earlier) + channel.index, count if ragged else None)
            y = x / (root * code.root(root) if op.beta == 0.75 else root)
            code.store(job.result.at(code.task, earlier) + channel.index, y, count if ragged else None)
