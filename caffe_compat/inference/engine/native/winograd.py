"""3x3 convolution in Winograd's form. A task takes a few tiles through all three steps while they are in cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.inference.engine.native.compiling import Target, compiled
from caffe_compat.inference.engine.native.crew import SCRATCH_WORDS, Crew
from caffe_compat.inference.engine.native.memory import Arena
from caffe_compat.inference.engine.native.products import Block, Ending, accumulate, shares
from caffe_compat.inference.engine.native.simd import INT, Array, Code, Pointer, Value
from caffe_compat.inference.engine.native.winograd_forms import (
    INPUT,
    INPUT_RANGE,
    OUTPUT,
    PATCH,
    PLANES,
    TILE,
    transformed,
)
from caffe_compat.rewrites.ops import Conv, Floats

# Keeps planes from falling on the same cache sets.
_SKEW = 16


class WinogradConvolution:
    """With `pairs` the products are taken in int16, twice as many at a time. Each patch is scaled to fit."""

    def __init__(self, conv: Conv, adds: bool, target: Target, pairs: bool) -> None:
        self._window, (self._outputs, self._channels) = conv.window, conv.weight.shape[:2]
        self._block = block = Block.for_channels(self._outputs, target, self._channels)
        self._kernel = compiled(_convolve, target, block, Ending(adds, conv.rectified), pairs)
        self._weights, self._scales = transformed(conv.weight, block, pairs)
        self._bias, self._zeros = block.padded(conv.bias).copy(), np.zeros(max(conv.weight.shape[:2]), np.float32)
        # More tiles make each weight go further; fewer stay in cache. Half of the scratch memory leaves room to round.
        wanted = 24 if self._weights.nbytes < 3 << 20 else 72
        self._tiles_in_task = min(wanted, SCRATCH_WORDS // 2 // PLANES // (self._weights.shape[2] + block.width))

    def __call__(self, crew: Crew, arena: Arena, x: Any, addend: Any = None) -> Floats:
        height, width = self._window.positions(x.shape[:2])
        result, across, blocks = arena.empty(height, width, self._outputs), -(-width // TILE), len(self._weights)
        tiles = -(-height // TILE) * across
        # Few tiles and many weights: each thread reads its own part of the weights.
        splits = math.gcd(blocks, crew.threads) if tiles < self._tiles_in_task * crew.threads else 1
        tasks, each = shares(tiles, self._tiles_in_task, self._block.rows, crew.threads // splits)
        crew.run(
            self._kernel,
            tasks * splits,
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
            each=each,
            blocks=blocks // splits,
            splits=splits,
        )
        return result


@dataclass(frozen=True)
class _Planes:
    """In scratch memory: PLANES matrices, each with a row of `length` words for every tile of the task."""

    start: Pointer
    length: Value
    stride: Value

    def at(self, plane: Value | int, tile: Value) -> Pointer:
        return self.start + (self.stride * plane + tile * self.length)


def _convolve(
    code: Code,
    task: Value,
    scratch: Pointer,
    block: Block,
    ending: Ending,
    pairs: bool,
    *,
    source: Array,
    weights: Array,
    scales: Array,
    bias: Array,
    zeros: Array,
    addend: Array,
    result: Array,
    rows: Value,
    columns: Value,
    channels: Value,
    words: Value,
    top: Value,
    left: Value,
    height: Value,
    width: Value,
    outputs: Value,
    tiles: Value,
    each: Value,
    blocks: Value,
    splits: Value,
) -> None:
    """A task is `each` tiles by `blocks` blocks of output channels."""
    lanes, across, first = block.lanes, (width + (TILE - 1)) // TILE, task // splits * each
    count = each.at_most(tiles - first)
    groups = (count + (block.rows - 1)) // block.rows
    # Scratch memory: a patch between its two passes, a sink for outputs past the edge, each tile's scale, the planes.
    between, sink = scratch, scratch + PLANES * lanes
    tile_scales = sink + block.width
    patches = _Planes(tile_scales + each * lanes, words, each * words + _SKEW)
    sums = _Planes(patches.start + patches.stride * PLANES, code.value(INT(block.width)), each * block.width + _SKEW)
    places, addends = code.table(PLANES), code.table(TILE * TILE)

    def corner(tile: Value) -> tuple[Value, Value]:
        """Rows past the last tile repeat it."""
        index = (first + tile).at_most(tiles - 1)
        return index // across * TILE, index % across * TILE

    with code.loop(groups * block.rows) as tile:
        y, x = corner(tile.index)
        with code.loop(PATCH) as i:
            for j in range(PATCH):
                row, column = y - top + i.index, x - left + j
                inside = row.within(rows) & column.within(columns)
                code.put(
                    places, i.index * PATCH + j, inside.choose(source + (row * columns + column) * channels, zeros)
                )
        gain = _fit_to_int16(code, block, places, channels, tile_scales + tile.index * lanes) if pairs else None
        with code.loop(channels, step=lanes) as channel:

            def read_pixel(index: Value) -> Value:
                return code.load(code.get(places, index) + channel.index, block.mask(channels - channel.index))

            def write_plane(index: Value, vector: Value) -> None:
                place = patches.at(index, tile.index) + channel.index // (1 + pairs)
                code.store(place, vector if gain is None else code.to_int16(vector * gain))

            _both_ways(code, INPUT, read_pixel, write_plane, between)

    with code.loop(blocks) as turn:
        start = (task % splits * blocks + turn.index) * block.width
        with code.loop(PLANES) as plane:
            panel = start * PLANES + plane.index * block.width
            unit = scales + panel if pairs else None
            _multiply(code, block, patches, weights + panel * words, sums, plane.index, groups, unit)

        with code.loop(count) as tile:
            y, x = corner(tile.index)
            with code.loop(TILE) as i:
                for j in range(TILE):
                    at, slot = ((y + i.index) * width + x + j) * outputs + start, i.index * TILE + j
                    inside = (y + i.index < height) & (x + j < width)
                    code.put(places, slot, inside.choose(result + at, sink))
                    if ending.adds:
                        code.put(addends, slot, inside.choose(addend + at, zeros))
            with code.loop(block.width, step=lanes) as lane:
                shift, scale = code.load(bias + start + lane.index), code.load(tile_scales + tile.index * lanes)

                def read_plane(index: Value) -> Value:
                    return code.load(sums.at(index, tile.index) + lane.index)

                def write_pixel(index: Value, vector: Value) -> None:
                    target, extra = (code.get(table, index) + lane.index for table in (places, addends))
                    vector = (vector * scale if pairs else vector) + shift
                    ending.store(code, vector, target, extra, block.mask(outputs - start - lane.index))

                _both_ways(code, OUTPUT, read_plane, write_pixel, between)


def _both_ways(
    code: Code,
    matrix: NDArray[np.float64],
    read: Callable[[Value], Value],
    write: Callable[[Value, Value], None],
    between: Pointer,
) -> None:
    """Write `matrix @ square @ matrix.T` for a square of PATCH by PATCH vectors. Both are indexed row by row."""

    def combined(vectors: Sequence[Value]) -> list[Value]:
        rows = ([v if k == 1 else v * k for v, k in zip(vectors, row, strict=True) if k] for row in matrix.tolist())
        return [reduce(Value.__add__, terms) for terms in rows]

    with code.loop(PATCH) as column:
        for index, vector in enumerate(combined([read(column.index + row * PATCH) for row in range(PATCH)])):
            code.store(between + (column.index + index * PATCH) * code.lanes, vector)
    with code.loop(len(matrix)) as row:
        vectors = [code.load(between + (row.index * PATCH + index) * code.lanes) for index in range(PATCH)]
        for index, vector in enumerate(combined(vectors)):
            write(row.index * len(matrix) + index, vector)


def _fit_to_int16(code: Code, block: Block, places: Pointer, channels: Value, inverse: Pointer) -> Value:
    """The gain that takes a patch's largest magnitude to INPUT_RANGE. Its inverse is stored."""
    with code.loop(PLANES, [code.splat(1e-30)] * PATCH, step=PATCH) as row:
        pixels = [code.get(places, row.index + index) for index in range(PATCH)]
        with code.loop(channels, row.values, step=block.lanes) as channel:
            found = (code.load(pixel + channel.index, block.mask(channels - channel.index)) for pixel in pixels)
            channel.values = [code.magnitude(new).at_least(old) for new, old in zip(found, channel.values, strict=True)]
        row.values = channel.values
    largest = code.largest(reduce(Value.at_least, row.values))
    code.store(inverse, largest * (1 / INPUT_RANGE))
    return code.splat(INPUT_RANGE) / largest


def _multiply(
    code: Code,
    block: Block,
    patches: _Planes,
    weights: Pointer,
    sums: _Planes,
    plane: Value,
    groups: Value,
    scales: Pointer | None,
) -> None:
    """One plane's matrix product. With `scales` it is in int16, and they turn its sums back into floats."""
    words = patches.length
    # The next plane's weights follow these. They are fetched at an even pace while these are in use.
    pace = ((groups + (block.width - 1)) // groups).at_most(16)
    with code.loop(groups, [weights + words * block.width]) as group:
        tiles = [group.index * block.rows + index for index in range(block.rows)]
        rows = [patches.at(plane, tile) for tile in tiles]
        with code.loop(words, [*group.values, *[code.splat(0)] * (block.rows * block.vectors)]) as word:
            ahead, *totals = word.values
            code.prefetch(ahead)
            column = [row + word.index for row in rows]
            totals = accumulate(code, block, totals, column, weights + word.index * block.width, scales is not None)
            word.values = [ahead + pace, *totals]
        group.values, corner = word.values[:1], sums.at(plane, tiles[0])
        for index, total in enumerate(word.values[1:]):
            if scales is not None:
                total = code.from_int32(total) * code.load(scales + index % block.vectors * block.lanes)
            code.store(corner + index * block.lanes, total)
