"""The kernels of vision transformers."""

import math
from typing import NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import compiled
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.plan import Plan
from caffe_compat.backends.native.products import Block, accumulate
from caffe_compat.backends.native.simd import LINE, Array, Code, Number, Picture, Pointer, Value
from caffe_compat.graph.ops import Attention, LayerNorm

# Abramowitz and Stegun's formula 7.1.26 for the error function, which is within 1.5e-7.
_ERF_SCALE, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
# A multiple of every block's rows.
_KEYS_IN_CHUNK = 72


class _RowJob(NamedTuple):
    """A task is one row of the blob."""

    source: Picture
    result: Picture
    # A LayerNorm's scales, and then its shifts.
    weights: Array


def gelu(plan: Plan, result: Floats, x: Floats) -> None:
    kernel = compiled(_gelu, plan.target, x.shape[2] % plan.target.lanes != 0)
    plan.launch(kernel, len(x), _RowJob(plan.channels_last(x), result, result))


def layer_norm(op: LayerNorm, plan: Plan, result: Floats, x: Floats) -> None:
    kernel = compiled(_layer_norm, plan.target, op.eps, x.shape[2] % plan.target.lanes != 0)
    plan.launch(kernel, len(x), _RowJob(plan.channels_last(x), result, np.concatenate([op.scale, op.shift])))


def _gelu(code: Code, job: _RowJob, ragged: bool) -> None:
    with code.loop(job.source.columns) as column, code.loop(job.source.channels, step=code.lanes) as at:
        source, result = (each.at(code.task, column.index) + at.index for each in (job.source, job.result))
        count = job.source.channels - at.index if ragged else None
        x = code.load(source, count)
        size = code.magnitude(x)
        t, tail = code.splat(1) / (size * (_ERF_SCALE / math.sqrt(2)) + 1), code.splat(0)
        for term in _ERF_TERMS:
            tail = (tail + term / 2) * t
        code.store(result, x.at_least(0) - size * tail * code.exp(x * x * -0.5), count)


def _layer_norm(code: Code, job: _RowJob, eps: float, ragged: bool) -> None:
    channels = job.source.channels
    share = code.splat(1) / code.spread(channels)
    with code.loop(job.source.columns) as column:
        source, result = (each.at(code.task, column.index) for each in (job.source, job.result))

        def read(start: Pointer, channel: Value) -> Value:
            return code.load(start + channel, channels - channel if ragged else None)

        with code.loop(channels, [code.splat(0)], step=code.lanes) as channel:
            channel.values[0] += read(source, channel.index)
        mean = code.across(Value.__add__, channel.values[0]) * share
        with code.loop(channels, [code.splat(0)], step=code.lanes) as channel:
            centred = read(source, channel.index) - mean
            centred = code.first_lanes(centred, channels - channel.index) if ragged else centred
            channel.values[0] += centred * centred
        gain = code.splat(1) / code.root(code.across(Value.__add__, channel.values[0]) * share + eps)
        with code.loop(channels, step=code.lanes) as channel:
            x, scale, shift = (read(each, channel.index) for each in (source, job.weights, job.weights + channels))
            count = channels - channel.index if ragged else None
            code.store(result + channel.index, (x - mean) * gain * scale + shift, count)


class _AttentionJob(NamedTuple):
    """A task is a part of the queries of one window and head."""

    queries: Picture
    memory: Picture
    zeros: Array
    result: Picture
    # The sides of the keys' windows, and how many lie in a row.
    tall: Number
    wide: Number
    across: Number
    parts: Number


def attend(op: Attention, plan: Plan, result: Floats, queries: Floats, memory: Floats) -> None:
    ((down, across), sides), depth, target = op.windows(memory.shape[:2]), queries.shape[2] // op.heads, plan.target
    count = math.prod(sides) // op.query_stride**2
    block = Block.for_channels(min(count, target.registers // 8 * target.lanes), target)
    parts = -(-count // block.width)
    arrays = (plan.channels_last(queries), plan.channels_last(memory), np.zeros(memory.shape[2], np.float32), result)
    job = _AttentionJob._make((*arrays, *sides, across, parts))
    kernel = compiled(_attend, target, op.heads, depth, op.query_stride, block, Block.for_channels(depth, target))
    plan.launch(kernel, down * across * op.heads * parts, job)


def _attend(code: Code, job: _AttentionJob, heads: int, depth: int, stride: int, block: Block, out: Block) -> None:
    """The scores have a lane for each query, so the softmax needs no sum across lanes.

    Keys are taken a chunk at a time, so that they stay in cache. When a chunk raises a query's largest score, what
    has been summed for that query fades to match.
    """
    part, head, window = code.task % job.parts, code.task // job.parts % heads, code.task // job.parts // heads
    top, left, keys = window // job.across * job.tall, window % job.across * job.wide, job.tall * job.wide
    channels, width, vectors = heads * depth, block.width, range(0, block.width, code.lanes)
    # In scratch memory: the queries as columns, each query's sums, a row of factors, and a row of scores for each key.
    columns, sums = code.scratch, code.scratch + depth * width
    factors = sums + depth * (width + out.rows)
    scores = factors + (width + LINE)
    sources, targets, spare = code.table(2 * _KEYS_IN_CHUNK), code.table(width), code.table(depth)

    with code.loop(width) as query:
        number, wide = part * width + query.index, job.wide // stride
        y, x = top // stride + number // wide, left // stride + number % wide
        exists = (number // wide).within(job.tall // stride) & y.within(job.queries.rows)
        exists &= x.within(job.queries.columns)
        code.put(targets, query.index, exists.choose(job.result.at(y, x) + head * depth, spare))
        source = exists.choose(job.queries.at(y, x) + head * depth, job.zeros)
        with code.loop(depth, step=code.lanes) as channel:
            code.store(sums + (query.index * depth + channel.index), code.splat(0))
            for lane in range(code.lanes):
                code.copy_word(
                    columns + ((channel.index + lane) * width + query.index), source + (channel.index + lane)
                )

    def score(count: Value) -> None:
        with code.loop(count, step=block.rows) as group:
            rows = [code.get(sources, group.index + row) for row in range(block.rows)]
            for row in range(block.rows):
                for line in range(0, depth, LINE):
                    code.prefetch(rows[row] + (channels + line))
                    code.prefetch(code.get(sources, group.index + (_KEYS_IN_CHUNK + row)) + line)
            with code.loop(depth, [code.splat(0)] * (block.rows * block.vectors)) as channel:
                words = [row + channel.index for row in rows]
                channel.values = accumulate(code, block, channel.values, words, columns + channel.index * width)
            for index, total in enumerate(channel.values):
                code.store(scores + (group.index * width + index * code.lanes), total * depth**-0.5)

    def exponentiate(count: Value, earlier: list[Value], totals: list[Value]) -> list[Value]:
        """Gives the largest scores so far, and the totals of the powers."""
        with code.loop(count, earlier) as key:
            found = (code.load(scores + (key.index * width + lane)) for lane in vectors)
            key.values = [each.at_least(best) for each, best in zip(found, key.values, strict=True)]
        largest = key.values
        fading = [code.exp(old - new) for old, new in zip(earlier, largest, strict=True)]
        for lane, factor in zip(vectors, fading, strict=True):
            code.store(factors + lane, factor)
        with code.loop(count, list(map(Value.__mul__, totals, fading, strict=True))) as key:
            for index, lane in enumerate(vectors):
                place = scores + (key.index * width + lane)
                code.store(place, power := code.exp(code.load(place) - largest[index]))
                key.values[index] += power
        return largest + key.values

    def add_values(count: Value) -> None:
        with code.loop(depth, step=out.width) as channel, code.loop(width, step=out.rows) as group:
            cells = [(group.index + row, lane) for row in range(out.rows) for lane in range(0, out.width, code.lanes)]
            places = [sums + (row * depth + channel.index + lane) for row, lane in cells]
            faded = [code.load(at) * code.broadcast(factors + row) for at, (row, _) in zip(places, cells, strict=True)]
            with code.loop(count, faded) as key:
                shares = [scores + (key.index * width + group.index + row) for row in range(out.rows)]
                values = code.get(sources, key.index) + (channel.index + channels)
                key.values = accumulate(code, out, key.values, shares, values)
            for place, total in zip(places, key.values, strict=True):
                code.store(place, total)

    start = [code.splat(-math.inf)] * block.vectors + [code.splat(0)] * block.vectors
    with code.loop(keys, start, step=_KEYS_IN_CHUNK) as chunk:
        count = (keys - chunk.index).at_most(_KEYS_IN_CHUNK)
        with code.loop(2 * _KEYS_IN_CHUNK, [chunk.index // job.wide, chunk.index % job.wide]) as key:
            y, x = key.values
            inside = (top + y).within(job.memory.rows) & (left + x).within(job.memory.columns) & (y < job.tall)
            code.put(sources, key.index, inside.choose(job.memory.at(top + y, left + x) + head * depth, job.zeros))
            wraps = (x + 1).equals(job.wide)
            key.values = [wraps.choose(y + 1, y), wraps.choose(code.integer(0), x + 1)]
        score(count)
        chunk.values = exponentiate(count, chunk.values[: block.vectors], chunk.values[block.vectors :])
        add_values(count)

    for lane, total in zip(vectors, chunk.values[block.vectors :], strict=True):
        code.store(factors + lane, code.splat(1) / total)
    with code.loop(width) as query, code.loop(depth, step=code.lanes) as channel:
        found = code.load(sums + (query.index * depth + channel.index)) * code.broadcast(factors + query.index)
        code.store(code.get(targets, query.index) + channel.index, found)
