"""Pooling over rectangles that the values give."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from caffe_compat.graph.ops.base import Array, OnnxValue, OnnxWriter, Op
from caffe_compat.schema.shapes import Shape, require_pictures

# The heights and widths of the tiles that cover a bin.
_SPANS = (1, 2, 4, 8)


@dataclass(frozen=True)
class RegionMax(Op):
    """The maxima of (N, C, H, W) in the bins of R regions, as (R, C, bin rows, bin columns). An empty bin gives 0.

    The inputs after the first are whole numbers within the map. They are each bin's first row and its height, as
    (R, bin rows), where rows count on through the batch; then its first column and its width, as (R, bin columns).

    A table holds the maximum of every tile, so that a bin is a few overlapping tiles. That needs no loop in ONNX,
    whose own MaxRoiPool few runtimes have.
    """

    precision = "fp32"

    @property
    def sizes_vary(self) -> bool:
        """The number of tiles does."""
        return True

    @property
    def mixes_samples(self) -> bool:
        return True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        x, rows, _, columns, _ = inputs
        require_pictures(x)
        return [(rows[0], x[1], rows[1], columns[1])]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        node, (x, tops, heights, lefts, widths) = onnx.node, inputs
        channels, width = onnx.sizes(x, 1, 2), onnx.sizes(x, 3, 4)
        area = node("Mul", node("Mul", onnx.sizes(x, 0, 1), onnx.sizes(x, 2, 3)), width)
        tables = [each for table in _onnx_tables(onnx, x, 0) for each in _onnx_tables(onnx, table, 1)]
        table = node("Transpose", node("Concat", *tables, axis=0), perm=(0, 2, 3, 1))
        table = node("Reshape", table, node("Concat", (-1,), channels, axis=0))
        rows = _onnx_tiles(onnx, tops, heights, width, node("Mul", area, (len(_SPANS),)))
        columns = _onnx_tiles(onnx, lefts, widths, (1,), area)
        places = node("Add", node("Unsqueeze", rows, (1, 4)), node("Unsqueeze", columns, (0, 3)))
        sizes = onnx.slice(node("Shape", places), (2,), (5,), [0])
        found = node("Gather", table, node("Reshape", places, (-1,)))
        found = node("Reshape", found, node("Concat", (-1,), sizes, channels, axis=0))
        best = node("Transpose", node("Squeeze", onnx.reduce("Max", found, (0,)), (0,)), perm=(0, 3, 1, 2))
        areas = node("Mul", node("Unsqueeze", heights, (1, 3)), node("Unsqueeze", widths, (1, 2)))
        return node("Mul", best, node("Clip", areas, 0.0, 1.0))

    def compute(self, xp: Any, x: Array, tops: Array, heights: Array, lefts: Array, widths: Array) -> Array:
        pixels = xp.moveaxis(x, 1, 3).reshape(-1, x.shape[3], x.shape[1])
        (row_levels, rows), (column_levels, columns) = _tiles(xp, tops, heights), _tiles(xp, lefts, widths)
        by_rows = _tables(xp, pixels, 0, int(row_levels.max()))
        table = xp.stack([xp.stack(_tables(xp, each, 1, int(column_levels.max()))) for each in by_rows])
        best = None
        for row, column in product(rows, columns):
            found = table[row_levels[:, :, None], column_levels[:, None], row[:, :, None], column[:, None]]
            best = found if best is None else xp.where(found > best, found, best)
        return xp.moveaxis(best, 3, 1) * (heights[:, None, :, None] * widths[:, None, None] > 0)


def _tables(xp: Any, x: Array, axis: int, top_level: int) -> list[Array]:
    """For each span, the maximum of so many lines from each line on. Tiles that pass the end are never read."""
    tables = [x]
    for span in _SPANS[:top_level]:
        further = xp.roll(tables[-1], -span, axis)
        tables.append(xp.where(further > tables[-1], further, tables[-1]))
    return tables


def _tiles(xp: Any, starts: Array, lengths: Array) -> tuple[Array, list[Array]]:
    """Along one axis: which of the spans suits each bin, and where its tiles start. An empty bin's start at 0."""
    starts, lengths = (xp.asarray(xp.nan_to_num(each), dtype=xp.int64) for each in (starts * (lengths > 0), lengths))
    levels: Array = sum(1 * (lengths >= span) for span in _SPANS[1:])
    spans = 2**levels
    spare = xp.clip(lengths - spans, 0, None)
    count = int(((spare + spans - 1) // spans).max()) + 1
    return levels, [starts + xp.minimum(tile * spans, spare) for tile in range(count)]


def _onnx_tables(onnx: OnnxWriter, x: OnnxValue, axis: int) -> list[OnnxValue]:
    def table(span: int) -> OnnxValue:
        kernel = (1, span) if axis else (span, 1)
        return onnx.node("MaxPool", x, kernel_shape=kernel, pads=(0, 0, kernel[0] - 1, kernel[1] - 1))

    return [x, *map(table, _SPANS[1:])]


def _onnx_tiles(onnx: OnnxWriter, starts: OnnxValue, lengths: OnnxValue, step: Any, level_step: OnnxValue) -> OnnxValue:
    """As `_tiles`, but as one axis's part of the places in a flat table: (tiles, R, bins)."""
    node = onnx.node
    levels, spans = node("Mul", lengths, 0.0), node("Add", node("Mul", lengths, 0.0), 1.0)
    for span in _SPANS[1:]:
        fits = node("Clip", node("Sub", lengths, span - 1.0), 0.0, 1.0)
        levels, spans = node("Add", levels, fits), node("Add", spans, node("Mul", fits, span / 2))
    spare = node("Relu", node("Sub", lengths, spans))
    most = node("Reshape", onnx.reduce("Max", node("Ceil", node("Div", spare, spans)), (0, 1)), (1,))
    count = node("Squeeze", onnx.cast(node("Add", most, 1.0), np.int64), (0,))
    tiles = node("Reshape", onnx.cast(node("Range", 0, count, 1), np.float32), (-1, 1, 1))
    lines = node(
        "Add", node("Mul", starts, node("Clip", lengths, 0.0, 1.0)), node("Min", node("Mul", tiles, spans), spare)
    )
    lines, levels = (onnx.cast(each, np.int64) for each in (lines, levels))
    return node("Add", node("Mul", lines, step), node("Mul", levels, level_step))
