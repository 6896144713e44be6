"""1x1 convolution in int16."""

from typing import Any, NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.memory import Arena, Floats, aligned
from caffe_compat.backends.native.pairs import TINY, input_gain, pack_weights
from caffe_compat.backends.native.products import Block, Ending, accumulate, part_bounds, part_count
from caffe_compat.backends.native.simd import LINE, Array, Code, Number
from caffe_compat.backends.native.thread_pool import ThreadPool
from caffe_compat.graph.ops import Conv

_PIXELS_IN_TASK = 96


class _Job(NamedTuple):
    source: Array
    weights: Array
    scales: Array
    bias: Array
    addend: Array
    result: Array
    pixels: Number
    channels: Number
    outputs: Number
    # Each part of the pixels is a task.
    parts: Number


class PointwiseInPairs:
    def __init__(self, conv: Conv, adds: bool, target: Target) -> None:
        self._outputs, channels = conv.weight.shape[:2]
        self._block = block = Block.for_channels(self._outputs, target)
        self._kernel = compiled(_convolve, target, block, Ending(adds, conv.relu))
        in_pairs = block.padded(conv.weight).reshape(-1, block.width, channels // 2, 2).transpose(0, 2, 1, 3)
        self._weights, self._bias = aligned(in_pairs.shape[:3]), block.padded(conv.bias).copy()
        self._scales = pack_weights(np.array(in_pairs, order="C").reshape(*in_pairs.shape[:2], -1), self._weights)

    def __call__(self, pool: ThreadPool, arena: Arena, x: Any, addend: Any = None) -> Floats:
        result, pixels = arena.empty(*x.shape[:2], self._outputs), x.shape[0] * x.shape[1]
        parts = part_count(pixels, _PIXELS_IN_TASK, self._block, pool.threads)
        addend = result if addend is None else arena.dense(addend)
        arrays = (arena.dense(x), self._weights, self._scales, self._bias, addend, result)
        pool.run(self._kernel, parts, _Job(*arrays, pixels, x.shape[2], self._outputs, parts))
        return result


def _convolve(code: Code, job: _Job, block: Block, ending: Ending) -> None:
    """Each group of `block.rows` pixels has a slot in scratch memory: a line for its scale, and its int16 values."""
    first, count = part_bounds(code.task, job.parts, job.pixels, block)
    groups, words = (count + (block.rows - 1)) // block.rows, job.channels // 2
    slot_size = (words * block.rows + (2 * LINE - 1)) // LINE * LINE

    with code.loop(groups) as group:
        pixel, slot = first + group.index * block.rows, code.scratch + group.index * slot_size
        source, length = job.source + pixel * job.channels, (job.pixels - pixel).at_most(block.rows) * job.channels
        with code.loop(length, [code.splat(TINY)], step=code.lanes) as at:
            at.values[0] = code.magnitude(code.load(source + at.index, length - at.index)).at_least(at.values[0])
        gain, inverse = input_gain(code, at.values[0])
        code.store(slot, inverse)
        with code.loop(length, step=code.lanes) as at:
            code.store(
                slot + LINE + at.index // 2, code.to_int16(code.load(source + at.index, length - at.index) * gain)
            )

    with code.loop(job.outputs, step=block.width) as channel, code.loop(groups) as group:
        slot, weights = code.scratch + group.index * slot_size, job.weights + channel.index * words
        rows = [slot + LINE + words * row for row in range(block.rows)]
        with code.loop(words, [code.splat(0)] * (block.rows * block.vectors)) as word:
            column = [row + word.index for row in rows]
            word.values = accumulate(code, block, word.values, column, weights + word.index * block.width, pairs=True)
        for vector in range(block.vectors):
            output = channel.index + vector * code.lanes
            scale, shift = code.load(job.scales + output) * code.load(slot), code.load(job.bias + output)
            # Rows past the end go to the last pixel's place, and it is written after them.
            for row in reversed(range(block.rows)):
                place = (first + group.index * block.rows + row).at_most(job.pixels - 1) * job.outputs + output
                total = code.from_int32(word.values[row * block.vectors + vector]) * scale + shift
                ending.store(code, total, job.result + place, job.addend + place, block.mask(job.outputs - output))
