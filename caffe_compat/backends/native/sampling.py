"""Pooling, unpooling and resizing. A task is one row of the result."""

import math
from typing import NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import compiled
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.plan import Plan
from caffe_compat.backends.native.simd import Array, Code, Number, Picture, Value
from caffe_compat.graph.ops import Pool, PoolWithIndices, Resize, Upsample
from caffe_compat.schema.geometry import Window


class _PoolJob(NamedTuple):
    source: Picture
    result: Picture
    indices: Picture
    # The window's size, stride and pad.
    tap_rows: Number
    tap_columns: Number
    down: Number
    across: Number
    top: Number
    left: Number


class _Job(NamedTuple):
    source: Picture
    result: Picture


class _ResizeJob(NamedTuple):
    source: Picture
    result: Picture
    # For each row of the result and then each column: the one in the source that it follows, and the next one's share.
    places: Array
    shares: Array


def pool(op: Pool, plan: Plan, result: Floats, x: Floats) -> None:
    _launch_pool(op.kind, op.window or Window(x.shape[:2]), plan, result, result, x)


def pool_with_indices(op: PoolWithIndices, plan: Plan, result: Floats, indices: Floats, x: Floats) -> None:
    _launch_pool("indices", op.window, plan, result, indices, x)


def _launch_pool(kind: str, window: Window, plan: Plan, result: Floats, indices: Floats, x: Floats) -> None:
    ragged = _is_ragged(plan, x)
    vectors = 1 if ragged else math.gcd(x.shape[2] // plan.target.lanes, 4)
    job = _pool_job(plan.channels_last(x), result, indices, window)
    plan.launch(compiled(_pool, plan.target, kind, vectors, ragged), len(result), job)


def unpool(window: Window, plan: Plan, result: Floats, x: Floats, indices: Floats, *like: Floats) -> None:
    job = _pool_job(plan.channels_last(x), result, plan.channels_last(indices), window)
    plan.launch(compiled(_unpool, plan.target, _is_ragged(plan, x)), len(result), job)


def _pool_job(source: Floats, result: Floats, indices: Floats, window: Window) -> _PoolJob:
    return _PoolJob._make((source, result, indices, *window.kernel, *window.stride, *window.before))


def upsample(op: Upsample, plan: Plan, result: Floats, x: Floats) -> None:
    plan.launch(
        compiled(_upsample, plan.target, op, _is_ragged(plan, x)), len(result), _Job(plan.channels_last(x), result)
    )


def resize(op: Resize, plan: Plan, result: Floats, x: Floats, *like: Floats) -> None:
    repeats, sides = op.rule is not None and op.method == "nearest", zip(x.shape[:2], result.shape[:2], strict=True)
    places = np.concatenate(
        [np.arange(new) * old // new if repeats else np.linspace(0, old - 1, new) for old, new in sides]
    )
    job = _ResizeJob(plan.channels_last(x), result, places.astype(np.int64), (places % 1).astype(np.float32))
    plan.launch(compiled(_resize, plan.target, repeats, _is_ragged(plan, x)), len(result), job)


def _is_ragged(plan: Plan, x: Floats) -> bool:
    return bool(x.shape[2] % plan.target.lanes)


def _pool(code: Code, job: _PoolJob, kind: str, vectors: int, ragged: bool) -> None:
    def clipped(start: Value, taps: Value, size: Value) -> tuple[Value, Value]:
        """The first pixel of a window that is not padding, and how many there are."""
        return start.at_least(0), (start + taps).at_most(size) - start.at_least(0)

    source, sums, lanes = job.source, kind.endswith("mean"), range(0, vectors * code.lanes, code.lanes)
    y, tall = clipped(code.task * job.down - job.top, job.tap_rows, source.rows)
    with code.loop(job.result.columns) as pixel:
        x, wide = clipped(pixel.index * job.across - job.left, job.tap_columns, source.columns)
        with code.loop(source.channels, step=lanes.stop) as channel:
            count, start = source.channels - channel.index if ragged else None, [code.splat(0 if sums else -math.inf)]
            places = [code.spread(y * source.columns + x)] * vectors if kind == "indices" else []
            with code.loop(tall, start * vectors + places) as i:
                with code.loop(wide, i.values) as j:
                    here = source.at(y + i.index, x + j.index) + channel.index
                    pairs = list(zip((code.load(here + lane, count) for lane in lanes), j.values, strict=False))
                    place, best = code.spread((y + i.index) * source.columns + x + j.index), j.values[vectors:]
                    j.values = [total + found if sums else found.at_least(total) for found, total in pairs]
                    j.values += [(new > old).choose(place, each) for (new, old), each in zip(pairs, best, strict=False)]
                i.values = j.values
            area = code.spread(tall * wide if kind == "mean" else job.tap_rows * job.tap_columns)
            for index, total in enumerate(i.values):
                target = (job.result, job.indices)[index // vectors].at(code.task, pixel.index) + channel.index
                code.store(target + lanes[index % vectors], total / area if sums else total, count)


def _unpool(code: Code, job: _PoolJob, ragged: bool) -> None:
    def covering(place: Value, taps: Value, stride: Value, windows: Value) -> tuple[Value, Value]:
        """The first window that holds a place of the padded blob, and how many do. Where none does, any one."""
        last = (place // stride).at_most(windows - 1)
        first = ((place - taps + stride).at_least(0) // stride).at_most(last)
        return first, last - first + 1

    source, result = job.source, job.result
    y, tall = covering(code.task + job.top, job.tap_rows, job.down, source.rows)
    with code.loop(result.columns) as pixel:
        x, wide = covering(pixel.index + job.left, job.tap_columns, job.across, source.columns)
        own = code.spread(code.task * result.columns + pixel.index)
        with code.loop(result.channels, step=code.lanes) as channel:
            count = result.channels - channel.index if ragged else None
            with code.loop(tall, [code.splat(0)]) as i:
                with code.loop(wide, i.values) as j:
                    found, index = (
                        code.load(each.at(y + i.index, x + j.index) + channel.index, count)
                        for each in (source, job.indices)
                    )
                    j.values = [index.equals(own).choose(found, j.values[0])]
                i.values = j.values
            code.store(result.at(code.task, pixel.index) + channel.index, i.values[0], count)


def _resize(code: Code, job: _ResizeJob, repeats: bool, ragged: bool) -> None:
    def neighbours(index: Value, size: Value) -> tuple[Value, Value, Value]:
        first = code.read_integer(job.places, index)
        return first, (first + 1).at_most(size - 1), code.broadcast(job.shares + index)

    source, result = job.source, job.result
    *rows, down = neighbours(code.task, source.rows)
    with code.loop(result.columns) as pixel:
        *columns, across = neighbours(pixel.index + result.rows, source.columns)
        with code.loop(result.channels, step=code.lanes) as channel:
            count = result.channels - channel.index if ragged else None
            a, b, c, d = (code.load(source.at(y, x) + channel.index, count) for y in rows for x in columns)
            above, below = a + (b - a) * across, c + (d - c) * across
            blended = a if repeats else above + (below - above) * down
            code.store(result.at(code.task, pixel.index) + channel.index, blended, count)


def _upsample(code: Code, job: _Job, op: Upsample, ragged: bool) -> None:
    rows, columns, channels, factor = job.source.rows, job.source.columns, job.source.channels, op.factor
    # In halves of a result pixel: this row's place, counted from a second row of zeros above the source.
    position = code.task * 2 + round((op.origin + 1) * 2 * factor)
    upper, fraction = position // (2 * factor) - 2, code.spread(position % (2 * factor)) * (0.5 / factor)
    shares = [(upper + i).within(rows).choose(share, 0) for i, share in enumerate((code.splat(1) - fraction, fraction))]
    lines = [job.source.start + (upper + i).at_least(0).at_most(rows - 1) * job.source.down for i in range(2)]

    with code.loop(channels, step=code.lanes) as channel:
        count = channels - channel.index if ragged else None

        def between_rows(column: Value) -> Value:
            at = column.at_most(columns - 1) * job.source.across + channel.index
            above, below = (code.load(line + at, count) * share for line, share in zip(lines, shares, strict=True))
            return column.within(columns).choose(above + below, 0)

        # Each turn makes the pixels of one source column, or of the zeros at a side, from it and its neighbours.
        with code.loop(columns + 2, [code.splat(0)] * 2) as cell:
            (before, here), after = cell.values, between_rows(cell.index)
            first = job.result.at(code.task, cell.index * factor) + channel.index
            for index in range(factor):
                lean = op.origin + index / factor
                blended = here + ((after if lean > 0 else before) - here) * abs(lean)
                code.store(first + job.result.across * index, blended, count)
            cell.values = [here, after]
