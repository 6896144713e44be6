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

# A multiple of every block's rows.
_KEYS_IN_CHUNK = 72
# So many share the reading of a chunk. A multiple of every block's width.
_MOST_QUERIES = 192


class _RowJob(NamedTuple):
    """A task is one row of the blob."""

    source: Picture
    result: Picture
    # The scales, and then the shifts.
    weights: Array


def layer_norm(op: LayerNorm, plan: Plan, result: Floats, x: Floats) -> None:
    kernel = compiled(_layer_norm, plan.target, op.eps, x.shape[2] % plan.target.lanes != 0)
    plan.launch(kernel, len(x), _RowJob(plan.channels_last(x), result, np.concatenate([op.scale, op.shift])))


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
    # The queries in a part, in whole blocks.
    width: Number


def attend(op: Attention, plan: Plan, result: Floats, queries: Floats, memory: Floats) -> None:
    ((down, across), sides), depth, target = op.windows(memory.shape[:2]), queries.shape[2] // op.heads, plan.target
    count = math.prod(sides) // op.query_stride**2
    block = Block.for_channels(min(count, target.registers // 8 * target.lanes), target)
    parts = -(-count // _MOST_QUERIES)
    width = -(-count // (parts * block.width)) * block.width
    arrays = (plan.channels_last(queries), plan.channels_last(memory), np.zeros(memory.shape[2], np.float32), result)
    job = _AttentionJob._make((*arrays, *sides, across, parts, width))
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
    # In scratch memory, for all blocks: a row of factors, and a row of scores for each key. Then each block's slot.
    factors, scores = code.scratch, code.scratch + (width + LINE)
    slots = scores + (_KEYS_IN_CHUNK + 1) * width
    sources, targets, spare = code.table(_KEYS_IN_CHUNK), code.table(_MOST_QUERIES), code.table(depth)
    padded_depth = depth * (width + out.rows)

    def slot(first: Value) -> tuple[Pointer, Pointer, Pointer, Pointer]:
        """For a block of queries: themselves as columns, their largest scores, their totals, and their sums."""
        columns = slots + first // width * ((depth + 2) * width + padded_depth)
        return columns, columns + depth * width, columns + (depth + 1) * width, columns + (depth + 2) * width

    with code.loop(job.width) as query:
        number, wide, place = part * job.width + query.index, job.wide // stride, query.index % width
        y, x = top // stride + number // wide, left // stride + number % wide
        exists = (number // wide).within(job.tall // stride) & y.within(job.queries.rows)
        exists &= x.within(job.queries.columns)
        code.put(targets, query.index, exists.choose(job.result.at(y, x) + head * depth, spare))
        source = exists.choose(job.queries.at(y, x) + head * depth, job.zeros)
        columns, largest, totals, sums = slot(query.index)
        code.store(largest + place // code.lanes * code.lanes, code.splat(-math.inf))
        code.store(totals + place // code.lanes * code.lanes, code.splat(0))
        with code.loop(depth, step=code.lanes) as channel:
            code.store(sums + (place * depth + channel.index), code.splat(0))
            for lane in range(code.lanes):
                code.copy_word(columns + ((channel.index + lane) * width + place), source + (channel.index + lane))

    def score(count: Value, columns: Pointer) -> None:
        with code.loop(count, step=block.rows) as group:
            rows = [code.get(sources, group.index + row) for row in range(block.rows)]
            with code.loop(depth, [code.splat(0)] * (block.rows * block.vectors)) as channel:
                words = [row + channel.index for row in rows]
                channel.values = accumulate(code, block, channel.values, words, columns + channel.index * width)
            for index, total in enumerate(channel.values):
                code.store(scores + (group.index * width + index * code.lanes), total * depth**-0.5)

    def exponentiate(count: Value, largest: Pointer, totals: Pointer) -> None:
        earlier = [code.load(largest + lane) for lane in vectors]
        with code.loop(count, earlier) as key:
            found = (code.load(scores + (key.index * width + lane)) for lane in vectors)
            key.values = [each.at_least(best) for each, best in zip(found, key.values, strict=True)]
        peaks, faded = key.values, []
        for lane, old, new in zip(vectors, earlier, peaks, strict=True):
            code.store(largest + lane, new)
            code.store(factors + lane, factor := code.exp(old - new))
            faded.append(code.load(totals + lane) * factor)
        with code.loop(count, faded) as key:
            for index, lane in enumerate(vectors):
                place = scores + (key.index * width + lane)
                code.store(place, power := code.exp(code.load(place) - peaks[index]))
                key.values[index] += power
        for lane, total in zip(vectors, key.values, strict=True):
            code.store(totals + lane, total)

    def add_values(count: Value, sums: Pointer) -> None:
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

    with code.loop(keys, step=_KEYS_IN_CHUNK) as chunk:
        count = (keys - chunk.index).at_most(_KEYS_IN_CHUNK)
        with code.loop(_KEYS_IN_CHUNK, [chunk.index // job.wide, chunk.index % job.wide]) as key:
            y, x = key.values
            inside = (top + y).within(job.memory.rows) & (left + x).within(job.memory.columns) & (y < job.tall)
            source = inside.choose(job.memory.at(top + y, left + x) + head * depth, job.zeros)
            code.put(sources, key.index, source)
            for line in range(0, depth, LINE):
                code.prefetch(source + line)
                code.prefetch(source + (channels + line))
            wraps = (x + 1).equals(job.wide)
            key.values = [wraps.choose(y + 1, y), wraps.choose(code.integer(0), x + 1)]
        with code.loop(job.width, step=width) as first:
            columns, largest, totals, sums = slot(first.index)
            score(count, columns)
            exponentiate(count, largest, totals)
            add_values(count, sums)

    with code.loop(job.width) as query:
        (_, _, totals, sums), place = slot(query.index), query.index % width
        share = code.splat(1) / code.broadcast(totals + place)
        with code.loop(depth, step=code.lanes) as channel:
            found = code.load(sums + (place * depth + channel.index)) * share
            code.store(code.get(targets, query.index) + channel.index, found)
