"""Runs a graph one sample at a time, on (H, W, C) arrays. What is not worth a kernel is left to numpy."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np

from caffe_compat.converters.onnx_metadata import Metadata
from caffe_compat.inference.engine.base import Engine
from caffe_compat.inference.engine.devices import thread_count
from caffe_compat.inference.engine.native import sampling
from caffe_compat.inference.engine.native.channelwise import DepthwiseConvolution, Projection
from caffe_compat.inference.engine.native.compiling import Target
from caffe_compat.inference.engine.native.crew import Crew, shared_crew
from caffe_compat.inference.engine.native.direct import DirectConvolution
from caffe_compat.inference.engine.native.memory import Arena
from caffe_compat.inference.engine.native.pointwise import PointwiseInPairs
from caffe_compat.inference.engine.native.suitability import suits_pointwise_pairs, suits_winograd
from caffe_compat.inference.engine.native.winograd import WinogradConvolution
from caffe_compat.inference.engine.tiling import Results
from caffe_compat.rewrites import ops
from caffe_compat.rewrites.graph import Graph, Node, Program
from caffe_compat.rewrites.ops import Floats
from caffe_compat.schema.signature import Blobs

# Beyond this, more threads only wait for memory and for each other.
_MOST_THREADS = 32
_COMBINERS = {"sum": np.add, "product": np.multiply, "max": np.maximum}


class NativeEngine(Engine):
    """The graph must have no `suitability.obstacle`. `metadata.numbers` is "fp32" or "int16"."""

    def __init__(self, graph: Graph, metadata: Metadata, target: Target | None = None) -> None:
        super().__init__(metadata, "native")
        self._target, self._threads = target or Target.here(), min(thread_count(), _MOST_THREADS)
        self._arena = Arena()
        self._shapes = lru_cache(64)(lambda shapes: graph.shapes(dict(shapes)))
        self._outputs = graph.outputs
        self._program = Program(graph, self._function)

    def run_whole(self, blobs: Blobs) -> Results:
        shapes = self._shapes(tuple((name, blob.shape) for name, blob in blobs.items()))
        results = {blob: np.empty(shapes[value], np.float32) for blob, value in self._outputs.items()}
        with self._crew.lock, np.errstate(all="ignore"):
            for sample in range(len(next(iter(blobs.values())))):
                found = self._program({name: _as_pixels(blob[sample]) for name, blob in blobs.items()})
                for blob, result in results.items():
                    _as_pixels(result[sample])[...] = found.pop(blob)
            self._arena.shrink()
        return results

    @property
    def _crew(self) -> Crew:
        return shared_crew(self._target, self._threads)

    def _function(self, node: Node) -> Callable[..., Any]:
        match op := node.op:
            case ops.Conv():
                return self._staffed(self._convolution(op, adds=len(node.inputs) > 1))
            case ops.Dense(weight, bias):
                dense = self._staffed(DirectConvolution(ops.Conv(weight[:, :, None, None], bias), False, self._target))
                return lambda x: dense(x.transpose(2, 0, 1).reshape(1, 1, -1))
            case ops.Pool():
                return self._staffed(partial(sampling.pool, op, self._target))
            case ops.Enlarge():
                return self._staffed(partial(sampling.enlarge, op, self._target))
            case ops.Trim((top, left), (bottom, right)):
                return lambda x: x[top : -bottom or None, left : -right or None]
            case ops.Crop((top, left)):
                return lambda x, reference: x[top : top + reference.shape[0], left : left + reference.shape[1]]
            case ops.Channels(start, stop):
                return lambda x: x[:, :, start:stop]
        return partial(_in_numpy, op, self._arena)

    def _convolution(self, conv: ops.Conv, adds: bool) -> Callable[..., Floats]:
        arguments, pairs = (conv, adds, self._target), self.numbers == "int16"
        if suits_winograd(conv):
            return WinogradConvolution(*arguments, pairs)
        if conv.groups > 1:
            return DepthwiseConvolution(*arguments)
        if conv.window == ops.POINT and len(conv.bias) == 1:
            return Projection(*arguments)
        return PointwiseInPairs(*arguments) if pairs and suits_pointwise_pairs(conv) else DirectConvolution(*arguments)

    def _staffed(self, kernel: Callable[..., Floats]) -> Callable[..., Floats]:
        target, threads, arena = self._target, self._threads, self._arena
        return lambda *inputs: kernel(shared_crew(target, threads), arena, *inputs)


def _as_pixels(sample: Any) -> Any:
    """A view of (C, H, W) or (C,) as (H, W, C)."""
    return sample.transpose(1, 2, 0) if sample.ndim == 3 else sample[None, None]


def _in_numpy(op: ops.Op, arena: Arena, *inputs: Any) -> Floats:
    x, *others = (each if each.dtype == np.float32 else arena.dense(each) for each in inputs)
    height, width, channels = x.shape
    match op:
        case ops.Shuffle(factor):
            y = arena.empty(height, factor, width, factor, channels // factor**2)
            for row, column in np.ndindex(factor, factor):
                y[:, row, :, column] = x[:, :, row * factor + column :: factor**2]
            return y.reshape(height * factor, width * factor, -1)
        case ops.Stretch(count):
            y = arena.empty(height + 2 * count, width + 2 * count, channels)
            for (rows, to_rows), (columns, to_columns) in product(op.runs(height), op.runs(width)):
                y[to_rows, to_columns] = x[rows, columns]
            return y
        case ops.Concat():
            return np.concatenate(
                [x, *others], 2, out=arena.empty(height, width, sum(each.shape[2] for each in inputs))
            )
    y = arena.empty(*x.shape)
    match op:
        case ops.Affine(scale, shift):
            np.add(np.multiply(x, scale, out=y), shift, out=y)
        case ops.Rectify(slopes) if slopes.any():
            np.add(
                np.multiply(np.minimum(x, 0, out=y), slopes, out=y), np.maximum(x, 0, out=arena.empty(*x.shape)), out=y
            )
        case ops.Rectify():
            np.maximum(x, 0, out=y)
        case ops.Sigmoid():
            np.reciprocal(np.add(np.exp(np.negative(x, out=y), out=y), 1, out=y), out=y)
        case ops.Softmax():
            np.exp(np.subtract(x, x.max(2, keepdims=True), out=y), out=y)
            y /= y.sum(2, keepdims=True)
        case ops.Combine(kind):
            for other in others:
                x = _COMBINERS[kind](x, other, out=y)
            return x
        case _:
            raise NotImplementedError(op)
    return y
