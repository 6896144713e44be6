"""A direct convolution that skips the zeros in its input, which after a ReLU are about half of it.

Pixels have their zeros in different channels, so they are taken one at a time, and every product loads its weights.
That keeps pace only from the first-level cache, so all of a task's pixels use a small panel of weights before the next.
The sums are those of the plain kernel, in the same order.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_compat.backends.native.products import Block, Ending
from caffe_compat.backends.native.simd import LINE, Code, Pointer, Value

# The inputs of a panel, which are a slice of the window: one for each bit of an integer.
_SLICE = 64
# Fewer sums would wait for each other. More would not fit in the registers, or their weights in the cache.
_FEWEST_VECTORS, _MOST_VECTORS, _MOST_WIDTH = 8, 12, 144
# A shallower window is not worth looking through, and a deeper one's bits would not fit in scratch memory.
_LEAST_RUN, _MOST_DEPTH = 48, 1 << 16
# Of the outputs that whole panels work out.
_LEAST_USEFUL = 0.8
# Every so many pixels are looked at to choose the kernel.
_PROBE_STEP = 11
# So many words at the start of scratch memory stay the caller's.
_RESERVED = 1024


class Sparsity(NamedTuple):
    """How a kernel skips zeros."""

    # The blocks of outputs in a panel, or 0 if skipping does not suit the convolution.
    blocks: int
    # For the job's `sparsity`: the percentage and the number of slices, and then for each slice where it starts, its
    # first row of weights and its length.
    table: NDArray[np.int64]

    @classmethod
    def of(cls, outputs: int, starts: NDArray[np.int64], run: int, block: Block, percent: int) -> Sparsity:
        """For a window with `run` words at each of `starts`, in tasks where under `percent` of those are not zero."""
        blocks, widest = -(-outputs // block.width), min(_MOST_WIDTH // block.lanes, _MOST_VECTORS)
        counts = [count for count in range(1, widest + 1) if _FEWEST_VECTORS <= count * block.vectors <= widest]
        best = min(counts, key=lambda count: (-blocks % count, -count), default=0)
        useful = best and blocks / (blocks + -blocks % best)
        if useful <= _LEAST_USEFUL or run < _LEAST_RUN or len(starts) * run > _MOST_DEPTH:
            return cls(0, starts)
        slices = [
            (start + word, index * run + word, min(run - word, _SLICE))
            for index, start in enumerate(starts.tolist())
            for word in range(0, run, _SLICE)
        ]
        return cls(best, np.append([percent, len(slices)], slices))


class Task(NamedTuple):
    """So many `pixels` from `first` on, with their windows in `corners`, by `outputs` channels from `start`."""

    corners: Pointer
    first: Value
    pixels: Value
    start: Value
    outputs: Value


def end_if_sparse(
    code: Code, job: Any, weights: Pointer, task: Task, block: Block, ending: Ending, blocks: int
) -> None:
    """Do the task and leave the kernel, if it has enough zeros. `weights` are floats, as (blocks, depth, width)."""
    writer = _Writer(code, job, task, block, blocks)
    # With many threads, a task's outputs may fill only part of a panel, and the rest is wasted work.
    in_panels = (task.outputs + (writer.width - 1)) // writer.width * writer.width
    with code.only_if(writer.nonzero_percent() * in_panels < code.read_integer(job.sparsity, 0) * task.outputs):
        writer.convolve(weights, ending)
        code.return_now()


class _Writer:
    def __init__(self, code: Code, job: Any, task: Task, block: Block, blocks: int) -> None:
        self.code, self.job, self.task, self.block, self.blocks = code, job, task, block, blocks
        self.slices, self.depth = code.read_integer(job.sparsity, 1), job.runs * job.run
        self.width = blocks * block.width
        self.shifts = code.scratch + _RESERVED
        self.sums = self.shifts + self.width
        self.masks = self.sums + task.pixels * self.width

    def nonzero_percent(self) -> Value:
        code = self.code
        with code.loop(self.task.pixels, [code.integer(0)] * 2, step=_PROBE_STEP) as pixel:
            found, seen = pixel.values
            with code.loop(self.slices, [found]) as each:
                each.values[0] += code.count_bits(self._nonzero(pixel.index, each.index))
            pixel.values = [each.values[0], seen + self.depth]
        return pixel.values[0] * 100 // pixel.values[1]

    def convolve(self, weights: Pointer, ending: Ending) -> None:
        code, task, block = self.code, self.task, self.block
        with code.loop(task.pixels) as pixel, code.loop(self.slices) as each:
            # Loops are never empty, so a slice of nothing but zeros keeps one.
            mask = self._nonzero(pixel.index, each.index)
            code.put_integer(self.masks, each.index * task.pixels + pixel.index, mask.equals(0).choose(mask + 1, mask))
        with code.loop(task.outputs, step=self.width) as panel:
            # Blocks past the end repeat the last.
            offsets = (panel.index + index * block.width for index in range(self.blocks))
            firsts = [task.start + each.at_most(task.outputs - block.width) for each in offsets]
            channels = [first + lane for first in firsts for lane in range(0, block.width, code.lanes)]
            for index, channel in enumerate(channels):
                code.store(self.shifts + index * code.lanes, code.load(self.job.bias + channel))
            with code.loop(self.slices) as each:
                self._use_panel(each.index, [weights + first * self.depth for first in firsts], channels, ending)

    def _use_panel(self, index: Value, blocks: list[Pointer], channels: list[Value], ending: Ending) -> None:
        code, job, task, block = self.code, self.job, self.task, self.block
        offset, row, length = self._slice(index)
        rows, is_last = [each + row * block.width for each in blocks], (index + 1).equals(self.slices)
        # The next panel is fetched at an even pace, unless so few pixels will leave much of it unread.
        following = is_last.choose(self.depth * self.width - row * block.width, length * block.width)
        pace = code.integer(_SLICE * block.width // LINE - 1) // task.pixels + 1
        with code.loop(task.pixels) as pixel:
            with code.only_if(task.pixels > 2), code.loop(pace) as line:
                for each in rows:
                    code.prefetch(each + (following + (pixel.index * pace + line.index) * LINE))
            target, addend = (each.numbered(task.first + pixel.index) for each in (job.result, job.addend))
            with code.only_if(is_last):
                for place, picture in [(target, job.result), (addend, job.addend)][: 1 + ending.adds]:
                    for word in range(0, self.width, LINE):
                        code.prefetch(place + (picture.across * 2 + channels[0] + word))
            sums = self.sums + pixel.index * self.width
            mask = code.read_integer(self.masks, index * task.pixels + pixel.index)
            source = code.get(task.corners, pixel.index) + offset
            totals = self._products(source, mask, rows, index.equals(0).choose(self.shifts, sums))
            with code.builder.if_else(is_last.raw) as (finished, unfinished):
                with finished:
                    for channel, total in zip(channels, totals, strict=True):
                        count = block.mask(job.result.channels - channel)
                        ending.store(code, total, target + channel, addend + channel, count)
                with unfinished:
                    for number, total in enumerate(totals):
                        code.store(sums + number * code.lanes, total)

    def _products(self, source: Pointer, mask: Value, rows: list[Pointer], sums: Pointer) -> list[Value]:
        code, width = self.code, self.block.width
        before = [code.load(sums + lane) for lane in range(0, self.width, code.lanes)]
        with code.loop(code.count_bits(mask), [mask, *before]) as step:
            left, *totals = step.values
            x, place = code.broadcast(source + (word := code.lowest_bit(left))), word * width
            vectors = [code.load(row + place + lane) for row in rows for lane in range(0, width, code.lanes)]
            step.values = [left & (left - 1), *(total + x * each for total, each in zip(totals, vectors, strict=True))]
        return step.values[1:]

    def _slice(self, index: Value) -> list[Value]:
        return [self.code.read_integer(self.job.sparsity, index * 3 + field) for field in (2, 3, 4)]

    def _nonzero(self, pixel: Value, index: Value) -> Value:
        """A bit for each word of a slice."""
        code, (offset, _, length) = self.code, self._slice(index)
        place = code.get(self.task.corners, pixel) + offset
        with code.loop(length, [code.integer(0)], step=code.lanes) as word:
            word.values[0] += code.nonzero_lanes(code.load(place + word.index, length - word.index)) << word.index
        return word.values[0]
