"""Pooling, unpooling and upsampling. A task is one row of the result."""

import math
from typing import Any, NamedTuple

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.memory import Arena, Floats
from caffe_compat.backends.native.simd import Array, Code, Number, Value
from caffe_compat.backends.native.thread_pool import ThreadPool
from caffe_compat.graph.ops import Pool, PoolWithIndices, Unpool, Upsample
from caffe_compat.schema.geometry import Window


class _PoolJob(NamedTuple):
    source: Array
    result: Array
    indices: Array
    # The size of the blob that is pooled, and the width of the pooled one.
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
    # The height of the pooled blob.
    height: Number


class _UpsampleJob(NamedTuple):
    source: Array
    result: Array
    rows: Number
    columns: Number
    channels: Number


def pool(op: Pool | PoolWithIndices, target: Target, threads: ThreadPool, arena: Arena, x: Any) -> Floats:
    window, channels = op.window or Window(x.shape[:2]), x.shape[2]
    height, width = window.positions(x.shape[:2])
    kind = op.kind if isinstance(op, Pool) else "indices"
    results = arena.empty(1 + (kind == "indices"), height, width, channels)
    job = _pool_job(arena.dense(x), results[0], results[-1], x.shape, window)
    threads.run(compiled(_pool, target, kind, channels % target.lanes != 0), height, job)
    return results if kind == "indices" else results[0]


def unpool(op: Unpool, target: Target, threads: ThreadPool, arena: Arena, x: Any, indices: Any, like: Any) -> Floats:
    assert op.window
    result = arena.empty(*like.shape[:2], x.shape[2])
    job = _pool_job(arena.dense(x), result, arena.dense(indices), result.shape, op.window)
    threads.run(compiled(_unpool, target, x.shape[2] % target.lanes != 0), len(result), job)
    return result


def _pool_job(source: Floats, result: Floats, indices: Floats, shape: tuple[int, ...], window: Window) -> _PoolJob:
    height, width = indices.shape[:2]
    return _PoolJob._make(
        (source, result, indices, *shape, width, *window.kernel, *window.stride, *window.before, height)
    )


def upsample(op: Upsample, target: Target, pool: ThreadPool, arena: Arena, x: Any) -> Floats:
    rows, columns, channels = x.shape
    result = arena.empty((rows + 2) * op.factor, (columns + 2) * op.factor, channels)
    job = _UpsampleJob(arena.dense(x), result, rows, columns, channels)
    pool.run(compiled(_upsample, target, op, channels % target.lanes != 0), len(result), job)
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
            start = [code.splat(0 if kind.endswith("mean") else -math.inf), code.spread(y * job.columns + x)]
            with code.loop(tall, start[: 1 + (kind == "indices")]) as i:
                with code.loop(wide, i.values) as j:
                    offset, (total, *best) = i.index * job.columns + j.index, j.values
                    found = code.load(corner + offset * job.channels, count)
                    j.values = [total + found if kind.endswith("mean") else found.at_least(total)]
                    j.values += [(found > total).choose(start[1] + code.spread(offset), each) for each in best]
                i.values = j.values
            total, *best = i.values
            if kind.endswith("mean"):
                total = total / code.spread(tall * wide if kind == "mean" else job.tap_rows * job.tap_columns)
            at = (code.task * job.width + pixel.index) * job.channels + channel.index
            for blob, vector in zip((job.result, job.indices), (total, *best), strict=False):
                code.store(blob + at, vector, count)


def _unpool(code: Code, job: _PoolJob, ragged: bool) -> None:
    def covering(place: Value, taps: Value, stride: Value, windows: Value) -> tuple[Value, Value]:
        """The first window that holds a place of the padded blob, and how many do. Where none does, any one."""
        last = (place // stride).at_most(windows - 1)
        first = ((place - taps + stride).at_least(0) // stride).at_most(last)
        return first, last - first + 1

    y, tall = covering(code.task + job.top, job.tap_rows, job.down, job.height)
    with code.loop(job.columns) as pixel:
        x, wide = covering(pixel.index + job.left, job.tap_columns, job.across, job.width)
        own = code.task * job.columns + pixel.index
        with code.loop(job.channels, step=code.lanes) as channel:
            count = job.channels - channel.index if ragged else None
            with code.loop(tall, [code.splat(0)]) as i:
                with code.loop(wide, i.values) as j:
                    at = ((y + i.index) * job.width + x + j.index) * job.channels + channel.index
                    chosen = code.load(job.indices + at, count).equals(code.spread(own))
                    j.values = [chosen.choose(code.load(job.source + at, count), j.values[0])]
                i.values = j.values
            code.store(job.result + own * job.channels + channel.index, i.values[0], count)


def _upsample(code: Code, job: _UpsampleJob, op: Upsample, ragged: bool) -> None:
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
