"""1x1 convolution in int16."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.elementwise import in_even_steps
from caffe_compat.backends.native.memory import Floats, aligned
from caffe_compat.backends.native.pairs import TINY, input_gain, pack_weights
from caffe_compat.backends.native.plan import Plan
from caffe_compat.backends.native.products import Block, Ending, accumulate, cut, part_bounds, share_bounds
from caffe_compat.backends.native.simd import LINE, Array, Code, Number, Picture, Value
from caffe_compat.graph.ops import Conv
from caffe_compat.schema.geometry import POINT

_PIXELS_IN_TASK = 96
# A narrower layer gains less than converting its input costs, and a wider one would not fit in scratch memory.
_FEWEST_CHANNELS, _FEWEST_OUTPUTS, _MOST_CHANNELS = 32, 64, 4096


class _Job(NamedTuple):
    source: Picture
    weights: Array
    scales: Array
    bias: Array
    addend: Picture
    result: Picture
    parts: Number
    shares: Number


def suits_pairs(conv: Conv) -> bool:
    outputs, channels = conv.weight.shape[:2]
    is_pointwise = conv.window == replace(POINT, stride=conv.window.stride)
    return (
        is_pointwise
        and channels % 2 == 0
        and _FEWEST_CHANNELS <= channels <= _MOST_CHANNELS
        and outputs >= _FEWEST_OUTPUTS
    )


class PointwiseInPairs:
    def __init__(self, conv: Conv, ending: Ending, target: Target) -> None:
        self._stride, self._ending, (outputs, channels) = conv.window.stride, ending, conv.weight.shape[:2]
        self._block = block = Block.for_channels(outputs, target, channels)
        in_pairs = block.padded(conv.weight).reshape(-1, block.width, channels // 2, 2).transpose(0, 2, 1, 3)
        self._weights, self._bias = aligned(in_pairs.shape[:3]), block.padded(conv.bias).copy()
        self._scales = pack_weights(np.array(in_pairs, order="C").reshape(*in_pairs.shape[:2], -1), self._weights)

    def __call__(self, plan: Plan, result: Floats, x: Floats, addend: Floats | None = None) -> None:
        (rows, columns, outputs), (down, across) = result.shape, self._stride
        few = 4 * rows * columns < outputs
        parts, shares = cut(rows * columns, _PIXELS_IN_TASK, len(self._weights), self._block, plan.threads, few)
        x, addend = in_even_steps(plan, x[::down, ::across]), result if addend is None else in_even_steps(plan, addend)
        job = _Job(x, self._weights, self._scales, self._bias, addend, result, parts, shares)
        plan.launch(compiled(_convolve, plan.target, self._block, self._ending), parts * shares, job)


def _convolve(code: Code, job: _Job, block: Block, ending: Ending) -> None:
    """Each group of `block.rows` pixels has a slot in scratch memory: a line for its scale, and its int16 values."""
    pixels, channels, outputs = job.result.rows * job.result.columns, job.source.channels, job.result.channels
    first, count = part_bounds(code.task % job.parts, job.parts, pixels, block)
    start, length = share_bounds(code.task // job.parts, job.shares, outputs, block)
    groups, words = (count + (block.rows - 1)) // block.rows, channels // 2
    stride = (words + (LINE - 1)) // LINE * LINE
    slot_size = stride * block.rows + LINE

    def own_pixels(group: Value) -> list[Value]:
        return [(first + group * block.rows + row).at_most(pixels - 1) for row in range(block.rows)]

    with code.loop(groups) as group:
        sources, slot = list(map(job.source.numbered, own_pixels(group.index))), code.scratch + group.index * slot_size
        with code.loop(channels, [code.splat(TINY)] * block.rows, step=code.lanes) as at:
            found = (code.load(source + at.index, block.mask(channels - at.index)) for source in sources)
            at.values = [code.magnitude(new).at_least(old) for new, old in zip(found, at.values, strict=True)]
        gain, inverse = input_gain(code, reduce(Value.at_least, at.values))
        code.store(slot, inverse)
        with code.loop(channels, step=code.lanes) as at:
            for row, source in enumerate(sources):
                scaled = code.load(source + at.index, block.mask(channels - at.index)) * gain
                code.store(slot + (stride * row + at.index // 2 + LINE), code.to_int16(scaled))

    pace = ((groups + (block.width - 1)) // groups).at_most(LINE)
    with code.loop(length, step=block.width) as turn:
        channel = start + turn.index
        weights = job.weights + channel * words
        with code.loop(groups, [weights + words * block.width]) as group:
            slot = code.scratch + group.index * slot_size
            rows = [slot + (stride * row + LINE) for row in range(block.rows)]
            with code.loop(words, [*group.values, *[code.splat(0)] * (block.rows * block.vectors)]) as word:
                (ahead, *sums), column = word.values, [row + word.index for row in rows]
                code.prefetch(ahead)
                sums = accumulate(code, block, sums, column, weights + word.index * block.width, pairs=True)
                word.values = [ahead + pace, *sums]
            group.values, places = word.values[:1], own_pixels(group.index)
            for vector in range(block.vectors):
                output = channel + vector * code.lanes
                scale, shift = code.load(job.scales + output) * code.load(slot), code.load(job.bias + output)
                for pixel, total in zip(places, word.values[1 + vector :: block.vectors], strict=True):
                    target, addend = (each.numbered(pixel) + output for each in (job.result, job.addend))
                    y = code.from_int32(total) * scale + shift
                    ending.store(code, y, target, addend, block.mask(outputs - output))
