"""Convolutions that have too few outputs for each input to be a matrix product. Their vectors run along the inputs."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import Kernel, Target, compiled
from caffe_compat.backends.native.memory import Floats, aligned
from caffe_compat.backends.native.plan import Launch, Plan, SingleLaunch
from caffe_compat.backends.native.products import Ending
from caffe_compat.backends.native.simd import Array, Code, Number, Picture, Value
from caffe_compat.graph.ops import Conv
from caffe_compat.schema.geometry import Window

# The pixels of a row that are summed together.
_RUN = 8


class _Job(NamedTuple):
    """A task is one row of the result."""

    source: Picture
    addend: Picture
    result: Picture
    # For each vector of channels: a vector for each tap, and then the bias.
    weights: Array
    zeros: Array
    # The source's rows take turns in so many places.
    ring: Number


class _Channelwise(SingleLaunch):
    def __init__(self, conv: Conv, ending: Ending, taps: Floats, lanes: int) -> None:
        self._window, self._ending = conv.window, ending
        count, channels = taps.shape
        self._ragged, self._zeros = channels % lanes != 0, np.zeros(channels, np.float32)
        rows = np.zeros((count + 1, channels + -channels % lanes), np.float32)
        rows[:count, :channels], rows[count, : conv.outputs] = taps, conv.bias
        self._weights = aligned((rows.shape[1] // lanes, count + 1, lanes))
        self._weights[...] = rows.reshape(count + 1, -1, lanes).transpose(1, 0, 2)

    @abstractmethod
    def _kernel(self, target: Target) -> Kernel: ...

    def prepared(self, plan: Plan, result: Floats, x: Floats, addend: Floats | None = None) -> Launch:
        x, addend = plan.channels_last(x), result if addend is None else plan.channels_last(addend)
        return Launch(
            self._kernel(plan.target), len(result), _Job(x, addend, result, self._weights, self._zeros, len(x))
        )


class DepthwiseConvolution(_Channelwise):
    """Each channel has one filter of its own."""

    def __init__(self, conv: Conv, ending: Ending, target: Target) -> None:
        super().__init__(conv, ending, conv.weight.reshape(conv.groups, -1).T, target.lanes)

    def _kernel(self, target: Target) -> Kernel:
        return compiled(_depthwise, target, self._window, self._ending, self._ragged)


class Projection(_Channelwise):
    """A 1x1 convolution with one output, such as a side output."""

    def __init__(self, conv: Conv, ending: Ending, target: Target) -> None:
        super().__init__(conv, ending, conv.weight.reshape(1, -1), target.lanes)

    def _kernel(self, target: Target) -> Kernel:
        return compiled(_project, target, self._ending, self._ragged)


def _depthwise(code: Code, job: _Job, window: Window, ending: Ending, ragged: bool) -> None:
    (tap_rows, tap_columns), (down, across), (top, left) = window.kernel, window.stride, window.before
    # For each pixel of a run and each tap of a row, the column that it reads. Neighbours share most of them.
    reads = np.add.outer(np.arange(_RUN) * across, np.arange(tap_columns) * window.dilation[1]).tolist()
    offsets = sorted({offset for pixel in reads for offset in pixel})
    source, result, taps = job.source, job.result, tap_rows * tap_columns
    targets, addends = code.table(_RUN), code.table(_RUN)

    rows = [code.task * down - top + index * window.dilation[0] for index in range(tap_rows)]
    lines = [source.at(row.at_least(0) % job.ring, code.integer(0)) for row in rows]

    with code.loop(result.columns, step=_RUN) as run:
        for slot, offset in enumerate(offsets):
            column = run.index * across + (offset - left)
            for index, (row, line) in enumerate(zip(rows, lines, strict=True)):
                inside = row.within(source.rows) & column.within(source.columns)
                code.put(
                    code.scratch, index * len(offsets) + slot, inside.choose(line + column * source.across, job.zeros)
                )
        # Pixels past the end go to the last one's place, and it is written after them.
        for index in range(_RUN):
            column = (run.index + index).at_most(result.columns - 1)
            code.put(targets, index, result.at(code.task, column))
            if ending.adds:
                code.put(addends, index, job.addend.at(code.task, column))
        with code.loop(source.channels, step=code.lanes) as channel:
            count, weights = (
                source.channels - channel.index if ragged else None,
                job.weights + channel.index * (taps + 1),
            )
            with code.loop(tap_rows, [code.load(weights + taps * code.lanes)] * _RUN) as i:
                first = weights + i.index * (tap_columns * code.lanes)
                filters = [code.load(first + tap * code.lanes) for tap in range(tap_columns)]
                for slot, offset in enumerate(offsets):
                    found = code.load(code.get(code.scratch, i.index * len(offsets) + slot) + channel.index, count)
                    for index, pixel_reads in enumerate(reads):
                        if offset in pixel_reads:
                            i.values[index] += found * filters[pixel_reads.index(offset)]
            for index, total in reversed(list(enumerate(i.values))):
                target, addend = (code.get(table, index) + channel.index for table in (targets, addends))
                ending.store(code, total, target, addend, count)


def _project(code: Code, job: _Job, ending: Ending, ragged: bool) -> None:
    channels = job.source.channels
    with code.loop(job.result.columns) as column:
        source, addend, result = (each.at(code.task, column.index) for each in (job.source, job.addend, job.result))
        with code.loop(channels, [code.load(job.weights + code.lanes)], step=code.lanes) as channel:
            found = code.load(source + channel.index, channels - channel.index if ragged else None)
            channel.values[0] += found * code.load(job.weights + channel.index * 2)
        total = code.across(Value.__add__, channel.values[0])
        ending.store(code, total, result, addend, code.integer(1))
