"""Convolution in int16, straight from its definition."""

import math
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.direct import DirectConvolution
from caffe_compat.backends.native.elementwise import in_even_steps, padded, without_gaps
from caffe_compat.backends.native.memory import Floats, aligned
from caffe_compat.backends.native.pairs import INPUT_RANGE, TINY, input_gain, pack_weights
from caffe_compat.backends.native.plan import Launch, Plan, SingleLaunch
from caffe_compat.backends.native.products import Block, Ending, accumulate, cut, part_bounds, share_bounds, windows
from caffe_compat.backends.native.simd import LINE, Array, Code, Number, Picture, Value
from caffe_compat.backends.native.sparse import Sparsity, Task, end_if_sparse
from caffe_compat.graph.ops import Conv

_MOST_PIXELS, _WORDS_IN_TASK = 96, 128 << 10
# A narrower layer gains less than converting its input costs, and a deeper one would not fit in scratch memory.
_LEAST_DEPTH, _FEWEST_OUTPUTS, _MOST_DEPTH = 32, 32, 1 << 15
# Beyond this depth the inputs give up precision, which leaves the weights more of an int32 sum.
_DEPTH_AT_FULL_RANGE = 256
# With a smaller share of inputs that are not zero, skipping the zeros in fp32 is quicker.
_SPARSE_PERCENT, _SPARSE_PERCENT_WITH_VNNI = 55, 40


class _Job(NamedTuple):
    # Already padded, and with the steps from one window to the next.
    source: Picture
    addend: Picture
    result: Picture
    weights: Array
    scales: Array
    bias: Array
    parts: Number
    shares: Number
    input_range: Number
    # A window is `runs` runs of `run` floats. These integers say where each starts.
    starts: Array
    runs: Number
    run: Number
    # For skipping zeros, in fp32.
    plain_weights: Array
    sparsity: Array


def suits_pairs(conv: Conv) -> bool:
    return _LEAST_DEPTH <= conv.weight[0].size <= _MOST_DEPTH and conv.outputs >= _FEWEST_OUTPUTS


class DirectInPairs(SingleLaunch):
    def __init__(self, conv: Conv, ending: Ending, target: Target, plain: DirectConvolution) -> None:
        self._conv, self._ending, self._plain, channels = conv, ending, plain, conv.weight.shape[1]
        # With few channels, a run is a whole row of the window.
        self._by_rows = channels < target.lanes and conv.window.dilation[1] == 1
        self._run = channels * (conv.window.kernel[1] if self._by_rows else 1)
        self._block = Block.for_channels(conv.outputs, target, self._run)
        self._range = min(int(INPUT_RANGE * math.sqrt(_DEPTH_AT_FULL_RANGE / conv.weight[0].size)), INPUT_RANGE)

    def cost(self, samples: int, rows: int, columns: int) -> float:
        block, weight = self._block, self._conv.weight
        words = weight[0].size * (len(weight) + -len(weight) % block.width + LINE) / 2
        return samples * block.cost(rows * columns, words)

    @cached_property
    def _weights(self) -> tuple[Floats, Floats, Floats]:
        block, runs = self._block, self._conv.weight.transpose(0, 2, 3, 1).reshape(self._conv.outputs, -1, self._run)
        runs = np.pad(runs, ((0, 0), (0, 0), (0, 1))) if self._run % 2 else runs
        in_pairs = block.padded(runs).reshape(-1, block.width, runs[0].size // 2, 2).transpose(0, 2, 1, 3)
        words = aligned(in_pairs.shape[:3])
        scales = pack_weights(np.array(in_pairs, order="C").reshape(*in_pairs.shape[:2], -1), words, self._range)
        return words, scales, block.padded(self._conv.bias).copy()

    def prepared(self, plan: Plan, result: Floats, x: Floats, addend: Floats | None = None) -> Launch:
        window, block, (weights, scales, bias) = self._conv.window, self._block, self._weights
        x = plan.channels_last(padded(plan, x, window.before))
        if self._by_rows:
            x, window = without_gaps(plan, x), replace(window, kernel=(window.kernel[0], 1))
        starts = np.indices(window.kernel).reshape(2, -1).T @ np.multiply(x.strides[:2], window.dilation) // 4
        pixels, most = len(result) * result.shape[1], _WORDS_IN_TASK // weights.shape[1] // block.rows * block.rows
        most = min(max(most, block.rows), _MOST_PIXELS)
        parts, shares = cut(pixels, most, len(weights), block, plan.threads, 4 * pixels < self._conv.outputs)
        has_vnni = not {"avx512vnni", "avxvnni"}.isdisjoint(plan.target.features)
        percent = _SPARSE_PERCENT_WITH_VNNI if has_vnni else _SPARSE_PERCENT
        sparsity = Sparsity.of(self._conv.outputs, starts, self._run, block, percent)
        job = _Job(
            source=x[:: window.stride[0], :: window.stride[1]],
            addend=result if addend is None else in_even_steps(plan, addend),
            result=result,
            weights=weights,
            scales=scales,
            bias=bias,
            parts=parts,
            shares=shares,
            input_range=self._range,
            starts=starts,
            runs=len(starts),
            run=self._run,
            plain_weights=self._plain.weights[0] if sparsity.blocks else weights,
            sparsity=sparsity.table,
        )
        return Launch(compiled(_convolve, plan.target, block, self._ending, sparsity.blocks), parts * shares, job)


def _convolve(code: Code, job: _Job, block: Block, ending: Ending, panel_blocks: int) -> None:
    """Each group of `block.rows` pixels has a slot in scratch memory: a line for its scale, and its int16 windows."""
    pixels, outputs = job.result.rows * job.result.columns, job.result.channels
    first, count = part_bounds(code.task % job.parts, job.parts, pixels, block)
    start, length = share_bounds(code.task // job.parts, job.shares, outputs, block)
    groups, run_words = (count + (block.rows - 1)) // block.rows, (job.run + 1) // 2
    words, corners = job.runs * run_words, code.table(_MOST_PIXELS + 2 * block.rows)
    # A run's last vector spills past its end.
    stride = (words + (code.lanes // 2 + LINE - 1)) // LINE * LINE
    slot_size = stride * block.rows + LINE
    windows(code, corners, job.source, job.result.columns, first, count, block)
    if panel_blocks:
        task = Task(corners, first, count, start, length)
        end_if_sparse(code, job, job.plain_weights, task, block, ending, panel_blocks)

    with code.loop(groups) as group:
        sources = [code.get(corners, group.index * block.rows + row) for row in range(block.rows)]
        slot = code.scratch + group.index * slot_size

        def read(run: Value, at: Value) -> list[Value]:
            offset = code.read_integer(job.starts, run) + at
            return [code.load(source + offset, block.mask(job.run - at)) for source in sources]

        with code.loop(job.runs, [code.splat(TINY)] * block.rows) as run:
            with code.loop(job.run, run.values, step=code.lanes) as at:
                found = zip(read(run.index, at.index), at.values, strict=True)
                at.values = [code.magnitude(new).at_least(old) for new, old in found]
            run.values = at.values
        gain, inverse = input_gain(code, reduce(Value.at_least, run.values), code.spread(job.input_range))
        code.store(slot, inverse)
        with code.loop(job.runs) as run, code.loop(job.run, step=code.lanes) as at:
            place = slot + (run.index * run_words + at.index // 2 + LINE)
            for row, vector in enumerate(read(run.index, at.index)):
                code.store(place + stride * row, code.to_int16(vector * gain))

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
            group.values = word.values[:1]
            places = [(first + group.index * block.rows + row).at_most(pixels - 1) for row in range(block.rows)]
            for lane in range(block.vectors):
                output = channel + lane * code.lanes
                scale, shift = code.load(job.scales + output) * code.load(slot), code.load(job.bias + output)
                for pixel, total in zip(places, word.values[1 + lane :: block.vectors], strict=True):
                    target, addend = (each.numbered(pixel) + output for each in (job.result, job.addend))
                    y = code.from_int32(total) * scale + shift
                    ending.store(code, y, target, addend, block.mask(outputs - output))
