"""The operations that are not worth a kernel. NumPy does most of them, and torch the rare rest."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from caffe_compat.backends.native.memory import Floats
from caffe_compat.graph import ops
from caffe_compat.graph.graph import Node

_WRITTEN_HERE = ops.DepthToSpace | ops.Pad | ops.PRelu | ops.Relu | ops.RepeatLines | ops.Sigmoid


def is_in_numpy(op: ops.Op) -> bool:
    return isinstance(op, _WRITTEN_HERE) or type(op).compute is not ops.Op.compute


def computation(node: Node) -> Callable[..., Sequence[Floats]]:
    """A function from the node's inputs to its outputs, which may be views of them."""
    op = node.op
    run = partial(_in_numpy, op) if is_in_numpy(op) else _in_torch(node)

    def compute(*inputs: Floats) -> Sequence[Floats]:
        made = run(*inputs)
        return [np.asarray(each, np.float32) for each in (made if isinstance(made, Sequence) else [made])]

    return compute


def writer(node: Node) -> Callable[..., None]:
    """A function of the node's inputs and then its outputs, which it fills."""
    count, op, compute = len(node.inputs), node.op, computation(node)

    def fill(*blobs: Floats) -> None:
        for output, made in zip(blobs[count:], compute(*blobs[:count]), strict=True):
            output[...] = made

    return partial(_write, op) if isinstance(op, _WRITTEN_HERE) else fill


def _in_numpy(op: ops.Op, *inputs: Floats) -> Any:
    if not isinstance(op, _WRITTEN_HERE):
        return op.compute(np, *inputs)
    _write(op, inputs[0], y := np.empty(op.shapes(inputs[0].shape)[0], np.float32))
    return y


def _write(op: ops.Op, x: Floats, y: Floats) -> None:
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
        case ops.Relu(0):
            np.maximum(x, 0, out=y)
        case ops.Relu(slopes) | ops.PRelu(slopes):
            np.add(np.minimum(x, 0) * ops.per_channel(np.float32(slopes), x.ndim), np.maximum(x, 0), out=y)
        case ops.Sigmoid():
            np.reciprocal(np.add(np.exp(np.negative(x, out=y), out=y), 1, out=y), out=y)


def _in_torch(node: Node) -> Callable[..., Any]:
    from caffe_compat.backends.torch_engine import on_arrays  # torch is slow to import

    return on_arrays(node)
