"""3x3 convolution in Winograd's form. A task takes a few tiles through all three steps while they are in cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.memory import Arena, Floats
from caffe_compat.backends.native.pairs import TINY, input_gain
from caffe_compat.backends.native.products import Block, Ending, accumulate, part_bounds, part_count
from caffe_compat.backends.native.simd import LINE, Array, Code, Number, Pointer, Value
from caffe_compat.backends.native.thread_pool import SCRATCH_WORDS, ThreadPool
from caffe_compat.backends.native.winograd_forms import (
    INPUT,
    OUTPUT,
    PATCH,
    PLANES,
    TILE,
    transformed,
)
from caffe_compat.graph.ops import Conv


class _Job(NamedTuple):
    source: Array
    weights: Array
    scales: Array
    bias: Array
    # A pixel of padding.
    zeros: Array
    addend: Array
    result: Array
    # The source's size and pad, and the words that its channels take once transformed.
    rows: Number
    columns: Number
    channels: Number
    top: Number
    left: Number
    words: Number
    # The result's size.
    height: Number
    width: Number
    outputs: Number
    tiles: Number
    # The parts that the tiles are cut into, and the blocks of channels that a task makes of one part.
    parts: Number
    blocks: Number


class WinogradConvolution:
    """With `pairs` the products are taken in int16, twice as many at a time. Each patch is scaled to fit."""

    def __init__(self, conv: Conv, adds: bool, target: Target, pairs: bool) -> None:
        self._window, (self._outputs, self._channels) = conv.window, conv.weight.shape[:2]
        self._block = block = Block.for_channels(self._outputs, target, self._channels)
        self._kernel = compiled(_convolve, target, block, Ending(adds, conv.relu), pairs)
        self._weights, self._scales = transformed(conv.weight, block, pairs)
        self._bias, self._zeros = block.padded(conv.bias).copy(), np.zeros(max(self._channels, block.width), np.float32)
        # More tiles make each weight go further; fewer stay in cache. Half of the scratch memory leaves room to round.
        wanted = (24 if pairs else 48) if self._weights.nbytes < 1 << 20 else 72
        self._tiles_in_task = min(wanted, SCRATCH_WORDS // 2 // PLANES // (self._weights.shape[2] + block.width))

    def __call__(self, pool: ThreadPool, arena: Arena, x: Any, addend: Any = None) -> Floats:
        height, width = self._window.positions(x.shape[:2])
        result, across, blocks = arena.empty(height, width, self._outputs), -(-width // TILE), len(self._weights)
        tiles = -(-height // TILE) * across
        # Few tiles and many weights: each thread reads its own part of the weights.
        splits = math.gcd(blocks, pool.threads) if tiles < self._tiles_in_task * pool.threads else 1
        parts = part_count(tiles, self._tiles_in_task, self._block, pool.threads // splits)
        job = _Job(
            source=arena.dense(x),
            weights=self._weights,
            scales=self._scales,
            bias=self._bias,
            zeros=self._zeros,
            addend=result if addend is None else arena.dense(addend),
            result=result,
            rows=x.shape[0],
            columns=x.shape[1],
            channels=self._channels,
            words=self._weights.shape[2],
            top=self._window.before[0],
            left=self._window.before[1],
            height=height,
            width=width,
            outputs=self._outputs,
            tiles=tiles,
            parts=parts,
            blocks=blocks // splits,
        )
        pool.run(self._kernel, parts * splits, job)
        return result


@dataclass(frozen=True)
class _Planes:
    """In scratch memory: PLANES matrices, each with a row of `length` words for every tile of the task."""

    start: Pointer
    length: Value
    stride: Value

    def at(self, plane: Value | int, tile: Value) -> Pointer:
        return self.start + (self.stride * plane + tile * self.length)


def _convolve(code: Code, job: _Job, block: Block, ending: Ending, pairs: bool) -> None:
    task = _Task(code, job, block, pairs)
    with code.loop(task.groups * block.rows) as tile:
        task.transform_input(tile.index)
    with code.loop(job.blocks) as turn:
        channel = (code.task // job.parts * job.blocks + turn.index) * block.width
        with code.loop(PLANES) as plane:
            task.multiply(plane.index, channel)
        with code.loop(task.count) as tile:
            task.transform_output(tile.index, channel, ending)


class _Task:
    """Writes the steps of the kernel. Tiles are counted from the task's first, and multiplied in groups."""

    def __init__(self, code: Code, job: _Job, block: Block, pairs: bool) -> None:
        self.code, self.job, self.block, self.pairs = code, job, block, pairs
        self.first, self.count = part_bounds(code.task % job.parts, job.parts, job.tiles, block)
        self.groups = (self.count + (block.rows - 1)) // block.rows
        room = self.groups * block.rows
        self.places, self.addends = code.table(PLANES), code.table(TILE * TILE)
        # The rest is in scratch memory. A square between its two passes, and a sink for outputs past the edge:
        self.between = code.scratch
        self.sink = self.between + PLANES * LINE
        # For each tile its scale in int16, and two places to fetch ahead from:
        self.tile_scales = self.sink + 4 * LINE
        self.upcoming = self.tile_scales + room * LINE
        # Planes are skewed by a line, or they would fall on the same sets of the cache.
        self.patches = _Planes(self.upcoming + room * LINE, job.words, room * job.words + LINE)
        after = self.patches.start + self.patches.stride * PLANES
        self.sums = _Planes(after, code.integer(block.width), room * block.width + LINE)

    def transform_input(self, tile: Value) -> None:
        code, job = self.code, self.job
        y, x = self._corner(tile)
        with code.loop(PATCH) as i:
            for j in range(PATCH):
                row, column = y - job.top + i.index, x - job.left + j
                pixel = job.source + (row * job.columns + column) * job.channels
                inside = row.within(job.rows) & column.within(job.columns)
                code.put(self.places, i.index * PATCH + j, inside.choose(pixel, job.zeros))
        code.put(self.upcoming, tile * 2, job.result + (y * job.width + x) * job.outputs)
        y, x = (each + (PATCH - TILE) for each in self._corner(tile + self.count))
        code.put(self.upcoming, tile * 2 + 1, job.source + ((y - job.top) * job.columns + x - job.left) * job.channels)

        gain = self._fit_to_int16(tile) if self.pairs else None
        with code.loop(job.channels, step=code.lanes) as channel:

            def write(plane: Value, vector: Value) -> None:
                place = self.patches.at(plane, tile) + channel.index // (1 + self.pairs)
                code.store(place, vector if gain is None else code.to_int16(vector * gain))

            self._both_ways(INPUT, lambda index: self._channels(code.get(self.places, index), channel.index), write)

    def multiply(self, plane: Value, channel: Value) -> None:
        """One plane's matrix product, for the block of outputs that starts at `channel`."""
        code, job, block = self.code, self.job, self.block
        panel = channel * PLANES + plane * block.width
        weights = job.weights + panel * job.words
        # The next plane's weights follow these, and are fetched at an even pace while these are in use.
        pace = ((self.groups + (block.width - 1)) // self.groups).at_most(LINE)
        fetch_ahead = self._fetcher(plane, channel)
        with code.loop(self.groups, [weights + job.words * block.width]) as group:
            tiles = [group.index * block.rows + index for index in range(block.rows)]
            rows = [self.patches.at(plane, tile) for tile in tiles]
            for tile in tiles:
                fetch_ahead(tile)
            with code.loop(job.words, [*group.values, *[code.splat(0)] * (block.rows * block.vectors)]) as word:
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
        y, x = self._corner(tile)
        with code.loop(TILE) as i:
            for j in range(TILE):
                at, slot = ((y + i.index) * job.width + x + j) * job.outputs + channel, i.index * TILE + j
                inside = (y + i.index < job.height) & (x + j < job.width)
                code.put(self.places, slot, inside.choose(job.result + at, self.sink))
                if ending.adds:
                    code.put(self.addends, slot, inside.choose(job.addend + at, job.zeros))
        with code.loop(self.block.width, step=code.lanes) as lane:
            shift, scale = code.load(job.bias + channel + lane.index), code.load(self.tile_scales + tile * LINE)
            count = self.block.mask(job.outputs - channel - lane.index)

            def write(pixel: Value, vector: Value) -> None:
                target, addend = (code.get(table, pixel) + lane.index for table in (self.places, self.addends))
                ending.store(code, (vector * scale if self.pairs else vector) + shift, target, addend, count)

            self._both_ways(OUTPUT, lambda plane: code.load(self.sums.at(plane, tile) + lane.index), write)

    def _corner(self, tile: Value) -> tuple[Value, Value]:
        """A tile's first row and column in the result. Tiles past the last repeat it."""
        index, across = (self.first + tile).at_most(self.job.tiles - 1), (self.job.width + (TILE - 1)) // TILE
        return index // across * TILE, index % across * TILE

    def _channels(self, pixel: Pointer, channel: Value) -> Value:
        return self.code.load(pixel + channel, self.block.mask(self.job.channels - channel))

    def _both_ways(
        self, matrix: NDArray[np.float64], read: Callable[[Value], Value], write: Callable[[Value, Value], None]
    ) -> None:
        """Write `matrix @ square @ matrix.T` for a square of PATCH by PATCH vectors. Both are indexed row by row."""
        code = self.code

        def combined(vectors: Sequence[Value]) -> list[Value]:
            rows = ([v if k == 1 else v * k for v, k in zip(vectors, row, strict=True) if k] for row in matrix.tolist())
            return [reduce(Value.__add__, terms) for terms in rows]

        with code.loop(PATCH) as column:
            for index, vector in enumerate(combined([read(column.index + row * PATCH) for row in range(PATCH)])):
                code.store(self.between + (column.index + index * PATCH) * code.lanes, vector)
        with code.loop(len(matrix)) as row:
            vectors = [code.load(self.between + (row.index * PATCH + index) * code.lanes) for index in range(PATCH)]
            for index, vector in enumerate(combined(vectors)):
                write(row.index * len(matrix) + index, vector)

    def _fit_to_int16(self, tile: Value) -> Value:
        """The gain for the patch. Its inverse is kept for the output."""
        code = self.code
        with code.loop(PLANES, [code.splat(TINY)] * PATCH, step=PATCH) as row:
            pixels = [code.get(self.places, row.index + index) for index in range(PATCH)]
            with code.loop(self.job.channels, row.values, step=code.lanes) as channel:
                found = (code.magnitude(self._channels(pixel, channel.index)) for pixel in pixels)
                channel.values = [new.at_least(old) for new, old in zip(found, channel.values, strict=True)]
            row.values = channel.values
        gain, inverse = input_gain(code, reduce(Value.at_least, row.values))
        code.store(self.tile_scales + tile * LINE, inverse)
        return gain

    def _fetcher(self, plane: Value, channel: Value) -> Callable[[Value], None]:
        """The products leave memory idle, and the transforms wait for it.

        So the first 16 planes each fetch one pixel of a tile's result, and the next 16 one of the pixels that the next
        task will be the first to read.
        """
        code, job = self.code, self.job
        reads, row, column = plane > TILE * TILE - 1, plane // TILE % TILE, plane % TILE
        in_source = (row * job.columns + column) * job.channels + channel % job.channels
        offset = reads.choose(in_source, (row * job.width + column) * job.outputs + channel)

        def fetch(tile: Value) -> None:
            place = code.get(self.upcoming, tile * 2 + reads.choose(code.integer(1), 0)) + offset
            for line in range(0, self.block.width, LINE):
                code.prefetch(place + line)

        return fetch
