"""Attention within windows, or over a whole picture."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from caffe_compat.backends.native.attention_pairs import AttentionInPairs
from caffe_compat.backends.native.compiling import compiled
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.plan import Plan
from caffe_compat.backends.native.products import Block, accumulate
from caffe_compat.backends.native.simd import LINE, Array, Code, Number, Picture, Pointer, Value
from caffe_compat.graph.ops import Attention

# A multiple of every block's rows.
_KEYS_IN_CHUNK = 72
# So many share the reading of a chunk. A multiple of every block's width.
_MOST_QUERIES = 192
# With fewer, scaling a chunk to int16 costs what that saves.
_FEWEST_QUERIES_IN_PAIRS = 128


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


def attend(op: Attention, pairs: bool, plan: Plan, result: Floats, queries: Floats, memory: Floats) -> None:
    ((down, across), sides), depth, target = op.windows(memory.shape[:2]), queries.shape[2] // op.heads, plan.target
    count = math.prod(sides) // op.query_stride**2
    block = Block.for_channels(min(count, target.registers // 8 * target.lanes), target)
    parts = -(-count // _MOST_QUERIES)
    width = -(-count // (parts * block.width)) * block.width
    arrays = (plan.channels_last(queries), plan.channels_last(memory), np.zeros(memory.shape[2], np.float32), result)
    job = _AttentionJob._make((*arrays, *sides, across, parts, width))
    out = Block.for_channels(depth, target)
    out = replace(out, rows=4) if out.vectors > 1 else out  # so that they divide a block of queries
    kernel = compiled(
        _attend, target, op.heads, depth, op.query_stride, block, out, pairs and count >= _FEWEST_QUERIES_IN_PAIRS
    )
    plan.launch(kernel, down * across * op.heads * parts, job)


def _attend(
    code: Code, job: _AttentionJob, heads: int, depth: int, stride: int, block: Block, out: Block, pairs: bool
) -> None:
    """The scores have a lane for each query, so the softmax needs no sum across lanes.

    Keys are taken a chunk at a time, so that they stay in cache. When a chunk raises a query's largest score, what
    has been summed for that query fades to match.
    """
    part, head, window = code.task % job.parts, code.task // job.parts % heads, code.task // job.parts // heads
    top, left, keys = window // job.across * job.tall, window % job.across * job.wide, job.tall * job.wide
    channels, width, vectors = heads * depth, block.width, range(0, block.width, code.lanes)
    # In scratch memory, for all blocks: what int16 needs, a row of factors, and a row of scores for each key. Then
    # each block's slot.
    packed = AttentionInPairs(code, depth, _KEYS_IN_CHUNK, width)
    factors, scores, words = packed.end, packed.end + (width + LINE), depth // (1 + pairs)
    slots = scores + (_KEYS_IN_CHUNK + 1) * width
    sources, targets, spare = code.table(_KEYS_IN_CHUNK), code.table(_MOST_QUERIES), code.table(depth)

    def slot(first: Value) -> tuple[Pointer, Pointer, Pointer, Pointer]:
        """For a block of queries: themselves as columns, their largest scores, their totals, and their sums."""
        columns = slots + first // width * (2 * (depth + 1) * width)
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
        if pairs:
            source = packed.query(source)
            code.copy_word(columns + (place + words * width), source + words)
        with code.loop(words, step=8) as word:
            for lane in range(8):
                code.copy_word(columns + ((word.index + lane) * width + place), source + (word.index + lane))

    def score(count: Value, columns: Pointer) -> None:
        with code.loop(count, step=block.rows) as group:
            numbers = [group.index + row for row in range(block.rows)]
            rows = [packed.key(each) if pairs else code.get(sources, each) for each in numbers]
            with code.loop(words, [code.splat(0)] * (block.rows * block.vectors)) as word:
                column = [row + word.index for row in rows]
                word.values = accumulate(code, block, word.values, column, columns + word.index * width, pairs)
            for index, total in enumerate(word.values):
                if pairs:
                    of_queries = code.load(columns + (words * width + index % block.vectors * code.lanes))
                    total = code.from_int32(total) * of_queries * code.broadcast(rows[index // block.vectors] + words)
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
            with code.loop((count + 1) // 2 if pairs else count, [code.splat(0)] * len(cells)) as key:
                shares = [scores + (key.index * width + group.index + row) for row in range(out.rows)]
                values = packed.values(key.index) if pairs else code.get(sources, key.index) + channels
                key.values = accumulate(code, out, key.values, shares, values + channel.index, pairs)
            for place, (row, lane), total in zip(places, cells, key.values, strict=True):
                total = packed.unscaled(total, row, channel.index + lane) if pairs else total
                code.store(place, code.load(place) * code.broadcast(factors + row) + total)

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
        if pairs:
            packed.pack_chunk(sources, channels)
        with code.loop(job.width, step=width) as first:
            columns, largest, totals, sums = slot(first.index)
            score(count, columns)
            exponentiate(count, largest, totals)
            if pairs:
                packed.pack_shares(scores, count)
            add_values(count, sums)

    with code.loop(job.width) as query:
        (_, _, totals, sums), place = slot(query.index), query.index % width
        share = code.splat(1) / code.broadcast(totals + place)
        with code.loop(depth, step=code.lanes) as channel:
            found = code.load(sums + (place * depth + channel.index)) * share
            code.store(code.get(targets, query.index) + channel.index, found)
