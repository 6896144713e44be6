"""Pooling and enlarging. A task is one row of the result."""

import math
from typing import Any

from caffe_compat.inference.engine.native.compiling import Target, compiled
from caffe_compat.inference.engine.native.crew import Crew
from caffe_compat.inference.engine.native.memory import Arena
from caffe_compat.inference.engine.native.simd import Array, Code, Pointer, Value
from caffe_compat.rewrites.ops import Floats, Pool, Sliding


def pool(op: Pool, target: Target, crew: Crew, arena: Arena, x: Any) -> Floats:
    rows, columns, channels = x.shape
    window = op.window or Sliding((rows, columns))
    height, width = window.positions((rows, columns))
    result = arena.empty(height, width, channels)
    crew.run(
        compiled(_pool, target, op.kind, channels % target.lanes != 0),
        height,
        source=arena.dense(x),
        result=result,
        rows=rows,
        columns=columns,
        channels=channels,
        width=width,
        **dict(zip(("tap_rows", "tap_columns"), window.kernel, strict=True)),
        **dict(zip(("down", "across"), window.stride, strict=True)),
        **dict(zip(("top", "left"), window.before, strict=True)),
    )
    return result


def enlarge(factor: int, target: Target, crew: Crew, arena: Arena, x: Any) -> Floats:
    rows, columns, channels = x.shape
    result = arena.empty((rows + 2) * factor, (columns + 2) * factor, channels)
    kernel = compiled(_enlarge, target, factor, channels % target.lanes != 0)
    crew.run(kernel, len(result), source=arena.dense(x), result=result, rows=rows, columns=columns, channels=channels)
    return result


def _pool(
    code: Code,
    task: Value,
    scratch: Pointer,
    kind: str,
    ragged: bool,
    *,
    source: Array,
    result: Array,
    rows: Value,
    columns: Value,
    channels: Value,
    width: Value,
    tap_rows: Value,
    tap_columns: Value,
    down: Value,
    across: Value,
    top: Value,
    left: Value,
) -> None:
    def clipped(start: Value, taps: Value, size: Value) -> tuple[Value, Value]:
        """The first pixel of a window that is not padding, and how many there are."""
        return start.at_least(0), (start + taps).at_most(size) - start.at_least(0)

    y, tall = clipped(task * down - top, tap_rows, rows)
    with code.loop(width) as pixel:
        x, wide = clipped(pixel.index * across - left, tap_columns, columns)
        with code.loop(channels, step=code.lanes) as channel:
            corner, count = source + (y * columns + x) * channels + channel.index, channels - channel.index
            with code.loop(tall, [code.splat(-math.inf if kind == "max" else 0)]) as i:
                with code.loop(wide, i.values) as j:
                    found = code.load(corner + (i.index * columns + j.index) * channels, count if ragged else None)
                    j.values = [found.at_least(j.values[0]) if kind == "max" else j.values[0] + found]
                i.values = j.values
            (total,) = i.values
            if kind != "max":
                total = total / code.spread(tall * wide if kind == "mean" else tap_rows * tap_columns)
            code.store(
                result + (task * width + pixel.index) * channels + channel.index, total, count if ragged else None
            )


def _enlarge(
    code: Code,
    task: Value,
    scratch: Pointer,
    factor: int,
    ragged: bool,
    *,
    source: Array,
    result: Array,
    rows: Value,
    columns: Value,
    channels: Value,
) -> None:
    # In halves of a result pixel: this row's centre, from that of the second row of zeros above the source.
    position = task * 2 + (factor + 1)
    upper, fraction = position // (2 * factor) - 2, code.spread(position % (2 * factor)) * (0.5 / factor)
    shares = [(upper + i).within(rows).choose(share, 0) for i, share in enumerate((code.splat(1) - fraction, fraction))]
    lines = [source + (upper + i).at_least(0).at_most(rows - 1) * columns * channels for i in range(2)]

    with code.loop(channels, step=code.lanes) as channel:
        count = channels - channel.index if ragged else None

        def between_rows(column: Value) -> Value:
            at = column.at_most(columns - 1) * channels + channel.index
            above, below = (code.load(line + at, count) * share for line, share in zip(lines, shares, strict=True))
            return (column < columns).choose(above + below, 0)

        # Each turn makes the pixels of one source column, or of the zeros at a side, from it and its neighbours.
        with code.loop(columns + 2, [code.splat(0)] * 2) as cell:
            (before, here), after = cell.values, between_rows(cell.index)
            first = result + (task * (columns + 2) + cell.index) * factor * channels + channel.index
            for index in range(factor):
                lean = (index + 0.5) / factor - 0.5
                code.store(first + channels * index, here + ((after if lean > 0 else before) - here) * abs(lean), count)
            cell.values = [here, after]
