"""Pooling and enlarging. A task is one row of the result."""

import math
from typing import Any, NamedTuple

from caffe_compat.inference.engine.native.compiling import Target, compiled
from caffe_compat.inference.engine.native.crew import Crew
from caffe_compat.inference.engine.native.memory import Arena
from caffe_compat.inference.engine.native.simd import Array, Code, Number, Value
from caffe_compat.rewrites.ops import Enlarge, Floats, Pool, Sliding


class _PoolJob(NamedTuple):
    source: Array
    result: Array
    # The source's size, and the result's width.
    rows: Number
    columns: Number
    channels: Number
    width: Number
    # The window's size, stride and pad.
    tap_rows: Number
    tap_columns: Number
    down: Number
    across: Number
    top: Number
    left: Number


class _EnlargeJob(NamedTuple):
    source: Array
    result: Array
    rows: Number
    columns: Number
    channels: Number


def pool(op: Pool, target: Target, crew: Crew, arena: Arena, x: Any) -> Floats:
    window, channels = op.window or Sliding(x.shape[:2]), x.shape[2]
    height, width = window.positions(x.shape[:2])
    result = arena.empty(height, width, channels)
    job = _PoolJob._make((arena.dense(x), result, *x.shape, width, *window.kernel, *window.stride, *window.before))
    crew.run(compiled(_pool, target, op.kind, channels % target.lanes != 0), height, job)
    return result


def enlarge(op: Enlarge, target: Target, crew: Crew, arena: Arena, x: Any) -> Floats:
    rows, columns, channels = x.shape
    result = arena.empty((rows + 2) * op.factor, (columns + 2) * op.factor, channels)
    job = _EnlargeJob(arena.dense(x), result, rows, columns, channels)
    crew.run(compiled(_enlarge, target, op, channels % target.lanes != 0), len(result), job)
    return result


def _pool(code: Code, job: _PoolJob, kind: str, ragged: bool) -> None:
    def clipped(start: Value, taps: Value, size: Value) -> tuple[Value, Value]:
        """The first pixel of a window that is not padding, and how many there are."""
        return start.at_least(0), (start + taps).at_most(size) - start.at_least(0)

    y, tall = clipped(code.task * job.down - job.top, job.tap_rows, job.rows)
    with code.loop(job.width) as pixel:
        x, wide = clipped(pixel.index * job.across - job.left, job.tap_columns, job.columns)
        with code.loop(job.channels, step=code.lanes) as channel:
            corner = job.source + (y * job.columns + x) * job.channels + channel.index
            count = job.channels - channel.index if ragged else None
            with code.loop(tall, [code.splat(-math.inf if kind == "max" else 0)]) as i:
                with code.loop(wide, i.values) as j:
                    found = code.load(corner + (i.index * job.columns + j.index) * job.channels, count)
                    j.values = [found.at_least(j.values[0]) if kind == "max" else j.values[0] + found]
                i.values = j.values
            (total,) = i.values
            if kind != "max":
                total = total / code.spread(tall * wide if kind == "mean" else job.tap_rows * job.tap_columns)
            code.store(job.result + (code.task * job.width + pixel.index) * job.channels + channel.index, total, count)


def _enlarge(code: Code, job: _EnlargeJob, op: Enlarge, ragged: bool) -> None:
    rows, columns, channels, factor = job.rows, job.columns, job.channels, op.factor
    # In halves of a result pixel: this row's place, counted from a second row of zeros above the source.
    position = code.task * 2 + round((op.origin + 1) * 2 * factor)
    upper, fraction = position // (2 * factor) - 2, code.spread(position % (2 * factor)) * (0.5 / factor)
    shares = [(upper + i).within(rows).choose(share, 0) for i, share in enumerate((code.splat(1) - fraction, fraction))]
    lines = [job.source + (upper + i).at_least(0).at_most(rows - 1) * columns * channels for i in range(2)]

    with code.loop(channels, step=code.lanes) as channel:
        count = channels - channel.index if ragged else None

        def between_rows(column: Value) -> Value:
            at = column.at_most(columns - 1) * channels + channel.index
            above, below = (code.load(line + at, count) * share for line, share in zip(lines, shares, strict=True))
            return column.within(columns).choose(above + below, 0)

        # Each turn makes the pixels of one source column, or of the zeros at a side, from it and its neighbours.
        with code.loop(columns + 2, [code.splat(0)] * 2) as cell:
            (before, here), after = cell.values, between_rows(cell.index)
            first = job.result + (code.task * (columns + 2) + cell.index) * factor * channels + channel.index
            for index in range(factor):
                lean = op.origin + index / factor
                code.store(first + channels * index, here + ((after if lean > 0 else before) - here) * abs(lean), count)
            cell.values = [here, after]
