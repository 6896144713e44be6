"""Runs a batch through operations that treat its samples apart.

A sample at a time keeps blobs in the cache. But deep layers have small blobs and many weights, which are slow to read
again for each sample, so from there on a group of samples goes through each layer together.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import batched

import numpy as np

from caffe_compat.backends.native.fusing import Separable
from caffe_compat.backends.native.planned_stage import PlannedStage
from caffe_compat.backends.native.planning import GraphPlanner, size_only
from caffe_compat.backends.native.thread_pool import ThreadPool
from caffe_compat.graph import ops
from caffe_compat.graph.graph import Node
from caffe_compat.schema.shapes import Shape
from caffe_compat.schema.signature import Blobs

# Sizes are in words. For samples that run side by side:
_MOST_MEMORY_APART = 128 << 20
# A layer is deep if it has so many times as many weights as values in a blob.
_DEEP = 4
# Fewer weights stay in the last-level cache anyway, and so does a group's blob of this size.
_CACHED_WORDS = 2 << 20
_LARGEST_GROUP = 16


class SampleStage:
    """Its results are valid until its next run."""

    def __init__(self, planner: GraphPlanner) -> None:
        self._whole, self._planner = PlannedStage(planner), planner
        self._deep_part, self._split = lru_cache(64)(self._find_deep_part), cache(self._split_at)

    def __call__(self, blobs: Blobs, pool: ThreadPool) -> Blobs:
        batches = {blob.shape[:1] for blob in blobs.values()}
        if len(batches) != 1 or (batch := batches.pop()) <= (1,):
            return self._whole(blobs, pool)
        deep, group = self._deep_part(tuple((name, (1, *blob.shape[1:])) for name, blob in blobs.items()))
        if group < 2:
            return _one_by_one(self._whole, blobs, batch[0], pool)
        return _joined(self._in_groups(deep, group, blobs, batch[0], pool), batch[0], self._planner.sizes)

    def _in_groups(
        self, deep: frozenset[Node], most: int, blobs: Blobs, count: int, pool: ThreadPool
    ) -> Iterator[Blobs]:
        """Groups are of about equal size, rounded up to give each thread as many samples."""
        first, later = self._split(deep)
        size = math.ceil(count / math.ceil(count / most))
        size += -size % pool.threads if size > pool.threads else 0
        for start in range(0, count, size):
            values = {name: blob[start : start + size] for name, blob in blobs.items()}
            values |= _one_by_one(first, values, min(size, count - start), pool)
            values |= later({name: values[name] for name in later.planner.graph.inputs}, pool)
            yield {name: values[name] for name in self._planner.graph.outputs}

    def _find_deep_part(self, inputs: tuple[tuple[str, Shape], ...]) -> tuple[frozenset[Node], int]:
        """The deep layers with all that follows them, and how many samples should go through those together."""
        graph = self._planner.graph
        sizes = {name: math.prod(shape) for name, shape in graph.shapes(dict(inputs)).items()}
        nodes, made, weights, largest = set[Node](), set[str](), 0, 1
        for node in graph.nodes:
            own, blob = _weights(node.op), max(sizes[name] for name in node.outputs + node.inputs[:1])
            weights += own if (is_deep := own > _DEEP * blob) else 0
            if is_deep or made.intersection(node.inputs):
                nodes.add(node)
                made.update(node.outputs)
                largest = max(largest, blob)
        if weights < _CACHED_WORDS:
            return frozenset(), 1
        # The more weights are spared, the more it is worth that blobs leave the cache.
        return frozenset(nodes), min(max(_CACHED_WORDS, weights // 2) // largest, _LARGEST_GROUP)

    def _split_at(self, deep: frozenset[Node]) -> list[PlannedStage]:
        nodes = self._planner.graph.nodes
        parts = [[node for node in nodes if (node in deep) == wanted] for wanted in (False, True)]
        return list(map(PlannedStage, self._planner.split(parts)))


def _weights(op: ops.Op) -> int:
    if isinstance(op, Separable):
        return sum(map(_weights, op.convs))
    return op.weight.size if isinstance(op, ops.Conv) else 0


def _one_by_one(stage: PlannedStage, blobs: Blobs, count: int, pool: ThreadPool) -> Blobs:
    samples = [{name: blobs[name][n : n + 1] for name in stage.planner.graph.inputs} for n in range(count)]
    # With a sample each, threads need not wait for each other after every layer.
    fits = stage.words_alone(samples[0], pool) * pool.threads <= _MOST_MEMORY_APART
    apart = count - count % pool.threads if fits else 0
    turns = [*batched(samples[:apart], pool.threads, strict=True), *([each] for each in samples[apart:])]
    return _joined((found for turn in turns for found in stage.side_by_side(turn, pool)), count, stage.planner.sizes)


def _joined(parts: Iterable[Blobs], count: int, sizes: set[str]) -> Blobs:
    """Each part is copied before the next is asked for. Of the values named in `sizes`, only the shape is kept."""
    results, done = {}, dict[str, int]()
    for part in parts:
        for name, top in part.items():
            start, shape = done.get(name, 0), (count, *top.shape[1:])
            if not start:
                results[name] = size_only(shape) if name in sizes else np.empty_like(top, shape=shape)
            done[name] = start + len(top)
            if name not in sizes:
                results[name][start : done[name]] = top
    return results
