"""Runs a graph on our kernels. Blobs have their usual axes, but pictures lie channels-last in memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from caffe_compat.backends.base import Engine
from caffe_compat.backends.devices import thread_count
from caffe_compat.backends.native import attention, numpy_ops, sampling
from caffe_compat.backends.native.channelwise import DepthwiseConvolution, Projection
from caffe_compat.backends.native.compiling import Target
from caffe_compat.backends.native.direct import DirectConvolution
from caffe_compat.backends.native.memory import Arena, Floats
from caffe_compat.backends.native.pointwise import PointwiseInPairs
from caffe_compat.backends.native.suitability import suits_pointwise_pairs, suits_winograd
from caffe_compat.backends.native.thread_pool import shared_pool
from caffe_compat.backends.native.winograd import WinogradConvolution
from caffe_compat.backends.tiling import Results
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.graph import ops
from caffe_compat.graph.graph import Graph, Node, Program
from caffe_compat.schema.geometry import POINT
from caffe_compat.schema.signature import Blobs

# Beyond this, more threads only wait for memory and for each other.
_MOST_THREADS = 32


class NativeEngine(Engine):
    """The graph must have no `suitability.obstacle`. `metadata.numbers` is "fp32" or "int16"."""

    def __init__(self, graph: Graph, metadata: Metadata, target: Target | None = None) -> None:
        super().__init__(metadata, "native", graph=graph)
        self._target, self._threads = target or Target.here(), min(thread_count(), _MOST_THREADS)
        self._arena = Arena()
        self._mixes_samples = any(node.op.mixes_samples for node in graph.nodes)
        self._program = Program(graph, self._function)

    def run_whole(self, blobs: Blobs) -> Results:
        batches = {blob.shape[:1] for blob in blobs.values()}
        samples = [blobs]
        # One at a time, a sample's blobs stay in the cache.
        if not self._mixes_samples and len(batches) == 1 and (batch := batches.pop()) > (1,):
            samples = [{name: blob[n : n + 1] for name, blob in blobs.items()} for n in range(batch[0])]
        with shared_pool(self._target, self._threads).lock, np.errstate(all="ignore"):
            found = [
                {name: np.array(top, np.float32, order="C") for name, top in self._program(each).items()}
                for each in samples
            ]
            self._arena.shrink()
        return (
            found[0] if len(found) == 1 else {name: np.concatenate([each[name] for each in found]) for name in found[0]}
        )

    def _function(self, node: Node) -> Callable[..., Any]:
        match op := node.op:
            case ops.Conv():
                return self._on_pictures(self._convolution(op, adds=len(node.inputs) > 1))
            case ops.Dense(weight, bias, axis):
                dense = self._on_pictures(
                    DirectConvolution(ops.Conv(weight[:, :, None, None], bias), False, self._target)
                )
                # Each row is a pixel of one picture.
                return lambda x: dense(x.reshape(-1, weight.shape[1]).T[None, :, None])[0, :, 0].T.reshape(
                    *x.shape[:axis], -1
                )
            case ops.Pool() | ops.PoolWithIndices():
                return self._on_pictures(partial(sampling.pool, op, self._target))
            case ops.Unpool():
                return self._on_pictures(partial(sampling.unpool, op, self._target))
            case ops.Upsample():
                return self._on_pictures(partial(sampling.upsample, op, self._target))
            case ops.Gelu():
                gelu = self._on_pictures(partial(attention.gelu, self._target))
                return lambda x: gelu(x) if x.ndim == 4 else gelu(x.reshape(1, -1, 1, 1)).reshape(x.shape)
            case ops.LayerNorm():
                return self._on_pictures(partial(attention.layer_norm, op, self._target))
            case ops.Attention():
                return self._on_pictures(partial(attention.attend, op, self._target))
        return partial(numpy_ops.run, op, self._arena)

    def _convolution(self, conv: ops.Conv, adds: bool) -> Callable[..., Floats]:
        arguments, pairs = (conv, adds, self._target), self.numbers == "int16"
        if suits_winograd(conv):
            return WinogradConvolution(*arguments, pairs)
        if conv.groups > 1:
            return DepthwiseConvolution(*arguments)
        if conv.window == POINT and len(conv.bias) == 1:
            return Projection(*arguments)
        return PointwiseInPairs(*arguments) if pairs and suits_pointwise_pairs(conv) else DirectConvolution(*arguments)

    def _on_pictures(self, kernel: Callable[..., Floats]) -> Callable[..., Any]:
        """A kernel takes one picture, (H, W, C). It gives one likewise, or several stacked along a first axis."""
        target, threads, arena = self._target, self._threads, self._arena

        def run(*inputs: Floats) -> Any:
            pool = shared_pool(target, threads)
            found = [kernel(pool, arena, *[x[n].transpose(1, 2, 0) for x in inputs]) for n in range(len(inputs[0]))]
            batch = found[0][None] if len(found) == 1 else np.stack(found)
            return batch.transpose(0, 3, 1, 2) if batch.ndim == 4 else list(batch.transpose(1, 0, 4, 2, 3))

        return run
