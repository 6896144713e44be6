"""Convolution with any window, straight from its definition."""

import math
from typing import Any, NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.memory import Arena, Floats, aligned
from caffe_compat.backends.native.products import Block, Ending, accumulate, part_bounds, part_count
from caffe_compat.backends.native.simd import Array, Code, Number
from caffe_compat.backends.native.thread_pool import ThreadPool
from caffe_compat.graph.ops import Conv

_PIXELS_IN_TASK = 192


class _Job(NamedTuple):
    # Already padded.
    source: Array
    weights: Array
    bias: Array
    addend: Array
    result: Array
    # The result's size.
    pixels: Number
    width: Number
    outputs: Number
    # The parts that the pixels are cut into, and the blocks of channels that a task makes of one part.
    parts: Number
    blocks: Number
    # The words from one window to the next.
    down: Number
    across: Number
    # Within a window: three nested loops, each with its length and its step in words.
    tap_rows: Number
    tap_down: Number
    tap_columns: Number
    tap_across: Number
    run: Number
    step: Number


class DirectConvolution:
    def __init__(self, conv: Conv, adds: bool, target: Target) -> None:
        self._window, self._outputs = conv.window, len(conv.bias)
        self._block = block = Block.for_channels(self._outputs, target)
        self._kernel = compiled(_convolve, target, block, Ending(adds, conv.relu))
        by_block = block.padded(conv.weight).transpose(0, 3, 4, 2, 1)
        self._weights, self._bias = aligned(by_block.shape), block.padded(conv.bias).copy()
        self._weights[...] = by_block

    def __call__(self, pool: ThreadPool, arena: Arena, x: Any, addend: Any = None) -> Floats:
        window, blocks, channels = self._window, len(self._weights), x.shape[2]
        height, width = window.positions(x.shape[:2])
        x = _padded(x, window.before, arena)
        row, column, channel = (stride // 4 for stride in x.strides)
        # Where a row of the window is one run of memory, it is one loop.
        joined = window.kernel[1] if window.dilation[1] * column == channels * channel else 1
        result, pixels = arena.empty(height, width, self._outputs), height * width
        # Few pixels and many weights: each thread reads its own part of the weights.
        splits = math.gcd(blocks, pool.threads) if pixels < min(self._outputs, _PIXELS_IN_TASK * pool.threads) else 1
        parts = part_count(pixels, _PIXELS_IN_TASK, self._block, pool.threads // splits)
        job = _Job(
            source=x,
            weights=self._weights,
            bias=self._bias,
            addend=result if addend is None else arena.dense(addend),
            result=result,
            pixels=pixels,
            parts=parts,
            width=width,
            outputs=self._outputs,
            blocks=blocks // splits,
            down=window.stride[0] * row,
            across=window.stride[1] * column,
            tap_rows=window.kernel[0],
            tap_down=window.dilation[0] * row,
            tap_columns=window.kernel[1] // joined,
            tap_across=window.dilation[1] * column,
            run=channels * joined,
            step=channel,
        )
        pool.run(self._kernel, parts * splits, job)
        return result


def _padded(x: Any, pads: tuple[int, ...], arena: Arena) -> Any:
    """As float32. A network's input stays in planes, which saves transposing it."""
    (top, left), (height, width, channels) = pads, x.shape
    if not top and not left and x.dtype == np.float32 and x.flags.aligned:
        return x
    size = (height + 2 * top, width + 2 * left)
    planar = abs(x.strides[2]) > abs(x.strides[1])
    padded = arena.empty(channels, *size).transpose(1, 2, 0) if planar else arena.empty(*size, channels)
    padded[:top] = padded[top + height :] = padded[:, :left] = padded[:, left + width :] = 0
    padded[top : top + height, left : left + width] = x
    return padded


def _convolve(code: Code, job: _Job, block: Block, ending: Ending) -> None:
    """A task is a part of the pixels by `blocks` blocks of channels. Rows past the last pixel repeat it."""
    first, count = part_bounds(code.task % job.parts, job.parts, job.pixels, block)
    with code.loop(count + (block.rows - 1)) as row:
        pixel = (first + row.index).at_most(job.pixels - 1)
        code.put(code.scratch, row.index, job.source + (pixel // job.width * job.down + pixel % job.width * job.across))

    with code.loop(job.blocks) as turn, code.loop(count, step=block.rows) as group:
        channel = (code.task // job.parts * job.blocks + turn.index) * block.width
        corners = [code.get(code.scratch, group.index + index) for index in range(block.rows)]
        sums = [code.load(job.bias + channel + index * block.lanes) for index in range(block.vectors)] * block.rows
        with code.loop(job.tap_rows, [job.weights + channel * job.tap_rows * job.tap_columns * job.run, *sums]) as y:
            with code.loop(job.tap_columns, y.values) as x:
                with code.loop(job.run, [y.index * job.tap_down + x.index * job.tap_across, *x.values]) as z:
                    offset, place, *sums = z.values
                    sums = accumulate(code, block, sums, [corner + offset for corner in corners], place)
                    z.values = [offset + job.step, place + block.width, *sums]
                x.values = z.values[1:]
            y.values = x.values
        for index, total in enumerate(y.values[1:]):
            row_index, vector = divmod(index, block.vectors)
            at = (first + group.index + row_index).at_most(job.pixels - 1) * job.outputs + channel
            lane = vector * block.lanes
            ending.store(
                code, total, job.result + at + lane, job.addend + at + lane, block.mask(job.outputs - channel - lane)
            )
