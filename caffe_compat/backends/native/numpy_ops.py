"""The operations that are not worth a kernel. Those that write large blobs here take their memory from the arena."""

from itertools import product
from typing import Any

import numpy as np

from caffe_compat.backends.native.memory import Arena
from caffe_compat.graph import ops

_COMBINERS = {"sum": np.add, "product": np.multiply, "max": np.maximum}


def run(op: ops.Op, arena: Arena, *given: Any) -> Any:
    inputs = [np.asarray(x, np.float32) for x in given[: op.first_size_input]]
    if not isinstance(op, WRITTEN_HERE):
        return op.compute(np, *inputs, *given[len(inputs) :])
    x, y = inputs[0], arena.blob(op.shapes(*(each.shape for each in given))[0])
    match op:
        case ops.DepthToSpace(factor):
            for row, column in np.ndindex(factor, factor):
                y[:, :, row::factor, column::factor] = x[:, row * factor + column :: factor**2]
        case ops.RepeatLines():
            for (rows, to_rows), (columns, to_columns) in product(*map(op.runs, x.shape[2:])):
                y[:, :, to_rows, to_columns] = x[:, :, rows, columns]
        case ops.Pad((top, left), _, value):
            y[...] = value
            y[:, :, top : top + x.shape[2], left : left + x.shape[3]] = x
        case ops.Concat(axis):
            np.concatenate(inputs, axis, out=y)
        case ops.Affine(scale, shift):
            np.add(np.multiply(x, ops.per_channel(scale, x.ndim), out=y), ops.per_channel(shift, x.ndim), out=y)
        case ops.Relu(0):
            np.maximum(x, 0, out=y)
        case ops.Relu(slopes) | ops.PRelu(slopes):
            np.multiply(np.minimum(x, 0, out=y), ops.per_channel(np.float32(slopes), x.ndim), out=y)
            y += np.maximum(x, 0, out=arena.blob(x.shape))
        case ops.Sigmoid():
            np.reciprocal(np.add(np.exp(np.negative(x, out=y), out=y), 1, out=y), out=y)
        case ops.Combine(kind):
            for other in inputs[1:]:
                x = _COMBINERS[kind](x, other, out=y)
            return x
    return y


WRITTEN_HERE = (
    ops.Affine
    | ops.Combine
    | ops.Concat
    | ops.DepthToSpace
    | ops.Pad
    | ops.PRelu
    | ops.Relu
    | ops.RepeatLines
    | ops.Sigmoid
)
