"""The kernels of vision transformers."""

import math
from typing import Any, NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.memory import Arena, Floats
from caffe_compat.backends.native.products import Block, accumulate
from caffe_compat.backends.native.simd import Array, Code, Number, Pointer, Value
from caffe_compat.backends.native.thread_pool import ThreadPool
from caffe_compat.graph.ops import Attention, LayerNorm

# Abramowitz and Stegun's formula 7.1.26 for the error function, which is within 1.5e-7.
_ERF_SCALE, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class _RowJob(NamedTuple):
    """A task is one row of the blob."""

    source: Array
    result: Array
    # A LayerNorm's scales, and then its shifts.
    weights: Array
    columns: Number
    channels: Number


def gelu(target: Target, pool: ThreadPool, arena: Arena, x: Any) -> Floats:
    result = arena.empty(*x.shape)
    pool.run(compiled(_gelu, target), len(x), _RowJob(arena.dense(x), result, result, *x.shape[1:]))
    return result


def layer_norm(op: LayerNorm, target: Target, pool: ThreadPool, arena: Arena, x: Any) -> Floats:
    result, weights = arena.empty(*x.shape), np.concatenate([op.scale, op.shift])
    kernel = compiled(_layer_norm, target, op.eps, x.shape[2] % target.lanes != 0)
    pool.run(kernel, len(x), _RowJob(arena.dense(x), result, weights, *x.shape[1:]))
    return result


def _gelu(code: Code, job: _RowJob) -> None:
    length = job.columns * job.channels
    with code.loop(length, step=code.lanes) as at:
        place, count = code.task * length + at.index, length - at.index
        x = code.load(job.source + place, count)
        size = code.magnitude(x)
        t, tail = code.splat(1) / (size * (_ERF_SCALE / math.sqrt(2)) + 1), code.splat(0)
        for term in _ERF_TERMS:
            tail = (tail + term / 2) * t
        code.store(job.result + place, x.at_least(0) - size * tail * code.exp(x * x * -0.5), count)


def _layer_norm(code: Code, job: _RowJob, eps: float, ragged: bool) -> None:
    share = code.splat(1) / code.spread(job.channels)
    with code.loop(job.columns) as column:
        pixel = (code.task * job.columns + column.index) * job.channels

        def read(start: Pointer, channel: Value) -> Value:
            return code.load(start + channel, job.channels - channel if ragged else None)

        with code.loop(job.channels, [code.splat(0)], step=code.lanes) as channel:
            channel.values[0] += read(job.source + pixel, channel.index)
        mean = code.across(Value.__add__, channel.values[0]) * share
        with code.loop(job.channels, [code.splat(0)], step=code.lanes) as channel:
            centred = read(job.source + pixel, channel.index) - mean
            centred = code.first_lanes(centred, job.channels - channel.index) if ragged else centred
            channel.values[0] += centred * centred
        gain = code.splat(1) / code.root(code.across(Value.__add__, channel.values[0]) * share + eps)
        with code.loop(job.channels, step=code.lanes) as channel:
            x, scale, shift = (
                read(each, channel.index) for each in (job.source + pixel, job.weights, job.weights + job.channels)
            )
            count = job.channels - channel.index if ragged else None
            code.store(job.result + pixel + channel.index, (x - mean) * gain * scale + shift, count)


class _AttentionJob(NamedTuple):
    """A task is a part of the queries of one window and head."""

    queries: Array
    memory: Array
    zeros: Array
    result: Array
    # The keys' size, and the sides of their windows.
    rows: Number
    columns: Number
    tall: Number
    wide: Number
    query_rows: Number
    query_columns: Number
    across: Number
    parts: Number


def attend(op: Attention, target: Target, pool: ThreadPool, arena: Arena, queries: Any, memory: Any) -> Floats:
    (down, across), sides = op.windows(memory.shape[:2])
    result, depth = arena.empty(*queries.shape), queries.shape[2] // op.heads
    count = math.prod(sides) // op.query_stride**2
    block = Block.for_channels(min(count, target.registers // 8 * target.lanes), target)
    parts = -(-count // block.width)
    arrays = (arena.dense(queries), arena.dense(memory), np.zeros(memory.shape[2], np.float32), result)
    job = _AttentionJob._make((*arrays, *memory.shape[:2], *sides, *queries.shape[:2], across, parts))
    kernel = compiled(_attend, target, op.heads, depth, op.query_stride, block, Block.for_channels(depth, target))
    pool.run(kernel, down * across * op.heads * parts, job)
    return result


def _attend(code: Code, job: _AttentionJob, heads: int, depth: int, stride: int, block: Block, out: Block) -> None:
    """The scores have a lane for each query, so the softmax needs no sum across lanes."""
    part, head, window = code.task % job.parts, code.task // job.parts % heads, code.task // job.parts // heads
    top, left, keys = window // job.across * job.tall, window % job.across * job.wide, job.tall * job.wide
    channels, width, vectors = heads * depth, block.width, range(0, block.width, code.lanes)
    # In scratch memory: the queries as columns, a row of totals, a row of scores for each key, and tables of pointers.
    columns, totals = code.scratch, code.scratch + depth * width
    scores, targets, spare = totals + width, code.table(width + out.rows), code.table(depth)
    sources = scores + (keys + block.rows) * width

    with code.loop(keys + block.rows) as key:
        y, x = top + key.index // job.wide, left + key.index % job.wide
        pixel = job.memory + ((y * job.columns + x) * (2 * channels) + head * depth)
        code.put(sources, key.index, (y.within(job.rows) & x.within(job.columns)).choose(pixel, job.zeros))
    with code.loop(width + out.rows) as query:
        number, wide = part * width + query.index, job.wide // stride
        y, x = top // stride + number // wide, left // stride + number % wide
        exists = query.index.within(code.integer(width)) & (number // wide).within(job.tall // stride)
        exists &= y.within(job.query_rows) & x.within(job.query_columns)
        offset = (y * job.query_columns + x) * channels + head * depth
        code.put(targets, query.index, exists.choose(job.result + offset, spare))
        source = exists.choose(job.queries + offset, job.zeros)
        with code.only_if(query.index < width), code.loop(depth) as channel:
            code.copy_word(columns + (channel.index * width + query.index), source + channel.index)

    with code.loop(keys, step=block.rows) as group:
        rows = [code.get(sources, group.index + row) for row in range(block.rows)]
        with code.loop(depth, [code.splat(0)] * (block.rows * block.vectors)) as channel:
            words = [row + channel.index for row in rows]
            channel.values = accumulate(code, block, channel.values, words, columns + channel.index * width)
        for index, total in enumerate(channel.values):
            code.store(scores + (group.index * width + index * code.lanes), total * depth**-0.5)

    with code.loop(keys, [code.splat(-math.inf)] * block.vectors) as key:
        found = (code.load(scores + (key.index * width + lane)) for lane in vectors)
        key.values = [each.at_least(best) for each, best in zip(found, key.values, strict=True)]
    largest = key.values
    with code.loop(keys, [code.splat(0)] * block.vectors) as key:
        for index, lane in enumerate(vectors):
            place = scores + (key.index * width + lane)
            code.store(place, power := code.exp(code.load(place) - largest[index]))
            key.values[index] += power
    for lane, total in zip(vectors, key.values, strict=True):
        code.store(totals + lane, code.splat(1) / total)

    with code.loop(depth, step=out.width) as channel, code.loop(width, step=out.rows) as group:
        with code.loop(keys, [code.splat(0)] * (out.rows * out.vectors)) as key:
            shares = [scores + (key.index * width + group.index + row) for row in range(out.rows)]
            values = code.get(sources, key.index) + (channel.index + channels)
            key.values = accumulate(code, out, key.values, shares, values)
        for index, total in enumerate(key.values):
            row, vector = divmod(index, out.vectors)
            target = code.get(targets, group.index + row) + (channel.index + vector * code.lanes)
            code.store(target, total * code.broadcast(totals + (group.index + row)))
