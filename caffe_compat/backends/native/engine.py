"""Runs a graph on our kernels. Blobs have their usual axes, but pictures lie channels-last in memory."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from caffe_compat.backends.base import Engine
from caffe_compat.backends.devices import thread_count
from caffe_compat.backends.native.compiling import Target
from caffe_compat.backends.native.fusing import fused
from caffe_compat.backends.native.kernels import planner
from caffe_compat.backends.native.stages import stages_of
from caffe_compat.backends.native.thread_pool import ThreadPool, lone_pool, shared_pool
from caffe_compat.backends.tiling import Results
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.graph.graph import Graph
from caffe_compat.schema.signature import Blobs
from caffe_compat.threads import keeps_to_one_core

# Beyond this, more threads only wait for memory and for each other.
_MOST_THREADS = 32
# A plan takes about three times the four bytes of each value in its largest blob.
_BYTES_PER_LARGEST = 12


class NativeEngine(Engine):
    """`metadata.numbers` is "fp32" or "int16"."""

    takes_turns = True

    def __init__(self, graph: Graph, metadata: Metadata, target: Target | None = None) -> None:
        # A layer's shapes may depend on values. Each stage then checks its own inputs as they come.
        super().__init__(metadata, "native", graph=None if graph.opaque else graph)
        self._target, self._threads = target or Target.here(), min(thread_count(), _MOST_THREADS)
        self._layers = [layer for _, layer in graph.opaque]
        graph = fused(graph)
        shapes, pairs = graph.shapes(), self.numbers == "int16"
        planners = {
            node: planner(node, shapes[node.outputs[0]], self._target, pairs) for node in graph.nodes if node.outputs
        }
        self._stages = stages_of(graph, {node: each for node, each in planners.items() if each})
        self._outputs = graph.outputs

    def run_whole(self, blobs: Blobs) -> Results:
        values = dict(blobs)
        with self._pool(blobs) as pool, pool.lock, np.errstate(all="ignore"):
            for layer in self._layers:
                layer.forget()
            for reads, stage in self._stages:
                values |= stage({name: values[name] for name in reads}, pool)
            return {blob: np.array(values[name], np.float32, order="C") for blob, name in self._outputs.items()}

    def _pool(self, blobs: Blobs) -> AbstractContextManager[ThreadPool]:
        """The caller's thread alone if it should keep to one core, and all such threads' blobs fit in the budget."""
        if keeps_to_one_core.get() and (shapes := self._shapes_for(blobs)):
            largest = max(map(math.prod, shapes.values()))
            if largest * _BYTES_PER_LARGEST * self._threads <= self.memory_budget:
                return lone_pool(self._target, self._threads)
        return nullcontext(shared_pool(self._target, self._threads))
