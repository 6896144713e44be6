"""Convolutions that have too few outputs for each input to be a matrix product. Their vectors run along the inputs."""

from typing import Any, NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.memory import Arena, Floats, aligned
from caffe_compat.backends.native.products import Ending
from caffe_compat.backends.native.simd import LINE, Array, Code, Number, Value
from caffe_compat.backends.native.thread_pool import ThreadPool
from caffe_compat.graph.ops import Conv
from caffe_compat.schema.geometry import Window

# The pixels of a row that are summed together.
_RUN = 8


class _Job(NamedTuple):
    """A task is one row of the result."""

    source: Array
    # A row of channels for each tap, then one for the bias and one of zeros. Each is `stride` words long.
    weights: Array
    addend: Array
    result: Array
    rows: Number
    columns: Number
    channels: Number
    stride: Number
    width: Number


class _Channelwise:
    def __init__(self, conv: Conv, kernel: Any, taps: Floats) -> None:
        self._window, self._outputs, self._kernel = conv.window, len(conv.bias), kernel
        count, channels = taps.shape
        self._weights = aligned((count + 2, channels + -channels % LINE))
        self._weights[:count, :channels], self._weights[count, : self._outputs] = taps, conv.bias

    def __call__(self, pool: ThreadPool, arena: Arena, x: Any, addend: Any = None) -> Floats:
        height, width = self._window.positions(x.shape[:2])
        result = arena.empty(height, width, self._outputs)
        arrays = (arena.dense(x), self._weights, result if addend is None else arena.dense(addend), result)
        pool.run(self._kernel, height, _Job._make((*arrays, *x.shape, self._weights.shape[1], width)))
        return result


class DepthwiseConvolution(_Channelwise):
    """Each channel has one filter of its own."""

    def __init__(self, conv: Conv, adds: bool, target: Target) -> None:
        variant = (conv.window, Ending(adds, conv.relu), conv.groups % target.lanes != 0)
        super().__init__(conv, compiled(_depthwise, target, *variant), conv.weight.reshape(conv.groups, -1).T)


class Projection(_Channelwise):
    """A 1x1 convolution with one output, such as a side output."""

    def __init__(self, conv: Conv, adds: bool, target: Target) -> None:
        variant = (Ending(adds, conv.relu), conv.weight.size % target.lanes != 0)
        super().__init__(conv, compiled(_project, target, *variant), conv.weight.reshape(1, -1))


def _depthwise(code: Code, job: _Job, window: Window, ending: Ending, ragged: bool) -> None:
    (tap_rows, tap_columns), (down, across), (top, left) = window.kernel, window.stride, window.before
    # For each pixel of a run and each tap of a row, the column that it reads. Neighbours share most of them.
    reads = np.add.outer(np.arange(_RUN) * across, np.arange(tap_columns) * window.dilation[1]).tolist()
    offsets = sorted({offset for pixel in reads for offset in pixel})
    bias = job.weights + job.stride * (tap_rows * tap_columns)
    zeros = bias + job.stride

    with code.loop(job.width, step=_RUN) as run:
        with code.loop(tap_rows) as i:
            row = code.task * down - top + i.index * window.dilation[0]
            for slot, offset in enumerate(offsets):
                column = run.index * across + (offset - left)
                pixel = job.source + (row * job.columns + column) * job.channels
                inside = row.within(job.rows) & column.within(job.columns)
                code.put(code.scratch, i.index * len(offsets) + slot, inside.choose(pixel, zeros))
        with code.loop(job.channels, step=code.lanes) as channel:
            count = job.channels - channel.index if ragged else None
            with code.loop(tap_rows, [code.load(bias + channel.index)] * _RUN) as i:
                first = job.weights + i.index * tap_columns * job.stride + channel.index
                taps = [code.load(first + job.stride * tap) for tap in range(tap_columns)]
                for slot, offset in enumerate(offsets):
                    found = code.load(code.get(code.scratch, i.index * len(offsets) + slot) + channel.index, count)
                    for index, pixel_reads in enumerate(reads):
                        if offset in pixel_reads:
                            i.values[index] += found * taps[pixel_reads.index(offset)]
            # Pixels past the end go to the last one's place, and it is written after them.
            for index, total in reversed(list(enumerate(i.values))):
                at = (code.task * job.width + (run.index + index).at_most(job.width - 1)) * job.channels + channel.index
                ending.store(code, total, job.result + at, job.addend + at, count)


def _project(code: Code, job: _Job, ending: Ending, ragged: bool) -> None:
    with code.loop(job.width) as column:
        pixel = code.task * job.width + column.index
        with code.loop(job.channels, [code.load(job.weights + job.stride)], step=code.lanes) as channel:
            count = job.channels - channel.index if ragged else None
            found = code.load(job.source + pixel * job.channels + channel.index, count)
            channel.values[0] += found * code.load(job.weights + channel.index)
        total = code.across(Value.__add__, channel.values[0])
        ending.store(code, total, job.result + pixel, job.addend + pixel, code.integer(1))
