"""Convolution in Winograd's form. A task takes a few tiles through all three steps while they are in cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.pairs import INPUT_RANGE, TINY, input_gain
from caffe_compat.backends.native.plan import Plan
from caffe_compat.backends.native.products import Block, Ending, accumulate, cut, part_bounds, share_bounds
from caffe_compat.backends.native.simd import LINE, Array, Code, Number, Picture, Pixels, Pointer, Value
from caffe_compat.backends.native.thread_pool import SCRATCH_WORDS
from caffe_compat.backends.native.winograd_forms import (
    INPUT,
    MOST_PIECES,
    PATCH,
    PLANES,
    Form,
    output_matrix,
    transformed,
)
from caffe_compat.graph.ops import Conv
from caffe_compat.schema.geometry import Window

# Transforming one value of a plane takes about as long as so many multiplications.
_TRANSFORM_COST = 14
# A narrower layer gains less from int16 than scaling its patches costs.
_FEWEST_CHANNELS_IN_PAIRS = 32


class Job(NamedTuple):
    source: Picture
    weights: Array
    scales: Array
    bias: Array
    # A pixel of padding.
    zeros: Array
    addend: Picture
    result: Picture
    # As integers: each piece's first row and column in a window, less the pad.
    corners: Array
    pieces: Number
    # The words that a piece's channels take once transformed.
    piece_words: Number
    stride: Number
    # A tile's outputs lie this far apart, and the tiles between them are interleaved with it.
    dilation: Number
    # The tiles in the whole batch, in one sample and in one row.
    tiles: Number
    in_sample: Number
    across: Number
    # The pictures above are the first sample's. So many words on are the next one's.
    source_step: Number
    addend_step: Number
    result_step: Number
    # The parts that the tiles are cut into, and the shares that the blocks of outputs are.
    parts: Number
    shares: Number


class WinogradConvolution:
    """With `pairs` the products are taken in int16, twice as many at a time. Each patch is scaled to fit."""

    def __init__(self, conv: Conv, form: Form, ending: Ending, target: Target, pairs: bool) -> None:
        self._conv, self._form, self._ending, (outputs, inputs) = conv, form, ending, conv.weight.shape[:2]
        self._block = block = Block.for_channels(outputs, target, inputs)
        self._depth = len(form.corners) * (inputs + -inputs % block.lanes)
        self._pairs = pairs and min(outputs, self._depth) >= _FEWEST_CHANNELS_IN_PAIRS

    def cost(self, samples: int, rows: int, columns: int) -> float:
        tiles = samples * math.prod(_tiles(length, self._conv.window, self._form) for length in (rows, columns))
        outputs = self._conv.outputs + -self._conv.outputs % self._block.width
        products = self._block.cost(tiles, self._depth * outputs / (1 + self._pairs))
        return float(PLANES * (products + tiles * _TRANSFORM_COST * (self._depth + outputs)))

    @cached_property
    def _weights(self) -> tuple[Floats, Floats, Floats]:
        filters = transformed(self._conv.weight, self._form, self._block, self._pairs)
        return *filters, self._block.padded(self._conv.bias).copy()

    def __call__(self, plan: Plan, result: Floats, x: Floats, addend: Floats | None = None) -> None:
        block, (weights, scales, bias) = self._block, self._weights
        # More tiles make each weight go further; fewer stay in cache. Half of the scratch memory leaves room to round.
        wanted = (24 if self._pairs else 48) if weights.nbytes < 1 << 20 else 72
        most = min(wanted, SCRATCH_WORDS // 2 // PLANES // (weights.shape[2] + block.width))
        x, addend = plan.channels_last(x), result if addend is None else plan.channels_last(addend)
        job = whole_job(self._conv.window, self._form, block, weights, result, x, addend)
        by_weights = job.tiles < min(most * plan.threads, result.shape[3] // 2)
        parts, shares = cut(job.tiles, most, len(weights), block, plan.threads, by_weights)
        kernel = compiled(_convolve, plan.target, self._form.tile, block, self._ending, self._pairs)
        plan.launch(kernel, parts * shares, job._replace(scales=scales, bias=bias, parts=parts, shares=shares))


def _tiles(length: int, window: Window, form: Form) -> int:
    return -(-length // (form.tile * window.dilation[0])) * window.dilation[0]


def whole_job(window: Window, form: Form, block: Block, weights: Floats, *batches: Floats) -> Job:
    """In one part, without scales or bias, for the result, the input and the addend."""
    result, x, addend = batches
    down, across = (_tiles(length, window, form) for length in result.shape[1:3])
    zeros = np.zeros(max(x.shape[3], block.width), np.float32)
    return Job(
        source=x[0],
        weights=weights,
        scales=zeros,
        bias=zeros,
        zeros=zeros,
        addend=addend[0],
        result=result[0],
        corners=np.multiply(form.corners, window.dilation) - window.before,
        pieces=len(form.corners),
        piece_words=weights.shape[-2] // len(form.corners),
        stride=form.stride,
        dilation=window.dilation[0],
        tiles=len(result) * down * across,
        in_sample=down * across,
        across=across,
        source_step=x.strides[0] // 4,
        addend_step=addend.strides[0] // 4,
        result_step=result.strides[0] // 4,
        parts=1,
        shares=1,
    )


@dataclass(frozen=True)
class _Planes:
    """In scratch memory: PLANES matrices, each with a row of `length` words for every tile of the task."""

    start: Pointer
    length: Value
    stride: Value

    def at(self, plane: Value | int, tile: Value) -> Pointer:
        return self.start + (self.stride * plane + tile * self.length)


def _convolve(code: Code, job: Job, side: int, block: Block, ending: Ending, pairs: bool) -> None:
    task = Task(code, job, code.task % job.parts, side, block, pairs)
    with code.loop(task.groups * block.rows) as tile:
        task.transform_input(tile.index)
    start, outputs = share_bounds(code.task // job.parts, job.shares, job.result.channels, block)
    with code.loop(outputs, step=block.width) as turn:
        channel = start + turn.index
        with code.loop(PLANES) as plane:
            task.multiply(plane.index, channel)
        with code.loop(task.count) as tile:
            task.transform_output(tile.index, channel, ending)


class Task:
    """Writes the steps of the kernel. Tiles are counted from the task's first, and multiplied in groups."""

    def __init__(self, code: Code, job: Job, part: Value, side: int, block: Block, pairs: bool) -> None:
        self.code, self.job, self.side, self.block, self.pairs = code, job, side, block, pairs
        self.words = job.pieces * job.piece_words
        self.first, self.count = part_bounds(part, job.parts, job.tiles, block)
        self.groups = (self.count + (block.rows - 1)) // block.rows
        room = self.groups * block.rows
        self.places, self.addends = code.table(PLANES * MOST_PIECES), code.table(side * side)
        # The rest is in scratch memory. A square between its two passes, and a sink for outputs past the edge:
        self.between = code.scratch
        self.sink = self.between + PLANES * LINE
        # For each tile its scale in int16, and two places to fetch ahead from:
        self.tile_scales = self.sink + 4 * LINE
        self.upcoming = self.tile_scales + room * LINE
        # Planes are skewed by a line, or they would fall on the same sets of the cache.
        self.patches = _Planes(self.upcoming + room * LINE, self.words, room * self.words + LINE)
        after = self.patches.start + self.patches.stride * PLANES
        self.sums = _Planes(after, code.integer(block.width), room * block.width + LINE)

    def transform_input(self, tile: Value) -> None:
        code, job = self.code, self.job
        (sample, y, x), step = self._corner(tile), job.stride * job.dilation
        source = job.source.moved(sample * job.source_step)
        with code.loop(job.pieces) as piece, code.loop(PATCH) as i:
            top, left = (code.read_integer(job.corners, piece.index * 2 + axis) for axis in (0, 1))
            for j in range(PATCH):
                row, column = y * job.stride + top + i.index * step, x * job.stride + left + step * j
                pixel = (row.within(source.rows) & column.within(source.columns)).choose(
                    source.at(row, column), job.zeros
                )
                code.put(self.places, piece.index * PLANES + i.index * PATCH + j, pixel)
        code.put(self.upcoming, tile * 2, job.result.at(y, x) + sample * job.result_step)
        sample, *corner = self._corner(tile + self.count)
        y, x = (each * job.stride + step * (PATCH - self.side) for each in corner)
        code.put(self.upcoming, tile * 2 + 1, job.source.at(y + top, x + left) + sample * job.source_step)

        gain = self._fit_to_int16(tile) if self.pairs else None
        with code.loop(job.pieces) as piece, code.loop(source.channels, step=code.lanes) as channel:

            def read(index: Value) -> Value:
                return self._channels(code.get(self.places, piece.index * PLANES + index), channel.index)

            def write(plane: Value, vector: Value) -> None:
                place = self.patches.at(plane, tile) + piece.index * job.piece_words + channel.index // (1 + self.pairs)
                code.store(place, vector if gain is None else code.to_int16(vector * gain))

            self.both_ways(INPUT, read, write)

    def multiply(self, plane: Value, channel: Value) -> None:
        """One plane's matrix product, for the block of outputs that starts at `channel`."""
        code, job, block = self.code, self.job, self.block
        panel = channel * PLANES + plane * block.width
        weights = job.weights + panel * self.words
        # The next plane's weights follow these, and are fetched at an even pace while these are in use.
        pace = ((self.groups + (block.width - 1)) // self.groups).at_most(LINE)
        fetch_ahead = self._fetcher(plane, channel)
        with code.loop(self.groups, [weights + self.words * block.width]) as group:
            tiles = [group.index * block.rows + index for index in range(block.rows)]
            rows = [self.patches.at(plane, tile) for tile in tiles]
            for tile in tiles:
                fetch_ahead(tile)
            with code.loop(self.words, [*group.values, *[code.splat(0)] * (block.rows * block.vectors)]) as word:
                ahead, *totals = word.values
                code.prefetch(ahead)
                column = [row + word.index for row in rows]
                word.values = [
                    ahead + pace,
                    *accumulate(code, block, totals, column, weights + word.index * block.width, self.pairs),
                ]
            group.values, corner = word.values[:1], self.sums.at(plane, tiles[0])
            for index, total in enumerate(word.values[1:]):
                if self.pairs:
                    total = code.from_int32(total) * code.load(job.scales + panel + index % block.vectors * code.lanes)
                code.store(corner + index * code.lanes, total)

    def transform_output(self, tile: Value, channel: Value, ending: Ending) -> None:
        code, job = self.code, self.job
        self.find_outputs(self.places, job.result, job.result_step, tile, channel, self.sink)
        if ending.adds:
            self.find_outputs(self.addends, job.addend, job.addend_step, tile, channel, job.zeros)
        with code.loop(self.block.width, step=code.lanes) as lane:
            shift, scale = code.load(job.bias + channel + lane.index), code.load(self.tile_scales + tile * LINE)
            count = self.block.mask(job.result.channels - channel - lane.index)

            def write(pixel: Value, vector: Value) -> None:
                target, addend = (code.get(table, pixel) + lane.index for table in (self.places, self.addends))
                ending.store(code, (vector * scale if self.pairs else vector) + shift, target, addend, count)

            self.both_ways(
                output_matrix(self.side), lambda plane: code.load(self.sums.at(plane, tile) + lane.index), write
            )

    def find_outputs(
        self, table: Pointer, picture: Pixels, step: Value, tile: Value, channel: Value, outside: Pointer
    ) -> None:
        """Put where a tile's pixels lie into the table, for a batch whose pictures are `step` words apart."""
        code, job, (sample, y, x) = self.code, self.job, self._corner(tile)
        with code.loop(self.side) as i:
            for j in range(self.side):
                row, column = y + i.index * job.dilation, x + job.dilation * j
                inside = (row < job.result.rows) & (column < job.result.columns)
                place = picture.at(row, column) + (sample * step + channel)
                code.put(table, i.index * self.side + j, inside.choose(place, outside))

    def _corner(self, tile: Value) -> tuple[Value, Value, Value]:
        """A tile's sample, and its first row and column in the result. Tiles past the last repeat it."""
        job, index = self.job, (self.first + tile).at_most(self.job.tiles - 1)
        sample, index = index // job.in_sample, index % job.in_sample
        row, column = (
            each // job.dilation * job.dilation * self.side + each % job.dilation
            for each in (index // job.across, index % job.across)
        )
        return sample, row, column

    def _channels(self, pixel: Pointer, channel: Value) -> Value:
        return self.code.load(pixel + channel, self.block.mask(self.job.source.channels - channel))

    def both_ways(
        self, matrix: NDArray[np.float64], read: Callable[[Value], Value], write: Callable[[Value, Value], None]
    ) -> None:
        """Write `matrix @ square @ matrix.T` for a square of vectors. Both are indexed row by row."""
        code, size = self.code, matrix.shape[1]

        def combined(vectors: Sequence[Value]) -> list[Value]:
            rows = ([v if k == 1 else v * k for v, k in zip(vectors, row, strict=True) if k] for row in matrix.tolist())
            return [reduce(Value.__add__, terms) for terms in rows]

        with code.loop(size) as column:
            for index, vector in enumerate(combined([read(column.index + row * size) for row in range(size)])):
                code.store(self.between + (column.index + index * size) * code.lanes, vector)
        with code.loop(len(matrix)) as row:
            vectors = [code.load(self.between + (row.index * size + index) * code.lanes) for index in range(size)]
            for index, vector in enumerate(combined(vectors)):
                write(row.index * len(matrix) + index, vector)

    def _fit_to_int16(self, tile: Value) -> Value:
        """The gain for the patch. Its inverse is kept for the output."""
        code = self.code
        with code.loop(self.job.pieces * PLANES, [code.splat(TINY)] * PATCH, step=PATCH) as row:
            pixels = [code.get(self.places, row.index + index) for index in range(PATCH)]
            with code.loop(self.job.source.channels, row.values, step=code.lanes) as channel:
                found = (code.magnitude(self._channels(pixel, channel.index)) for pixel in pixels)
                channel.values = [new.at_least(old) for new, old in zip(found, channel.values, strict=True)]
            row.values = channel.values
        gain, inverse = input_gain(code, reduce(Value.at_least, row.values), code.splat(INPUT_RANGE))
        code.store(self.tile_scales + tile * LINE, inverse)
        return gain

    def _fetcher(self, plane: Value, channel: Value) -> Callable[[Value], None]:
        """The products leave memory idle, and the transforms wait for it.

        So the first planes each fetch one pixel of a tile's result, and the others one of the pixels that the next
        task will be the first to read.
        """
        code, job = self.code, self.job
        reads = plane > self.side**2 - 1
        row, column = plane // self.side % self.side * job.dilation, plane % self.side * job.dilation
        in_source = (row * job.source.down + column * job.source.across) * job.stride + channel % job.source.channels
        offset = reads.choose(in_source, row * job.result.down + column * job.result.across + channel)

        def fetch(tile: Value) -> None:
            place = code.get(self.upcoming, tile * 2 + reads.choose(code.integer(1), 0)) + offset
            for line in range(0, self.block.width, LINE):
                code.prefetch(place + line)

        return fetch
