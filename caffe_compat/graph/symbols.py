"""Stand-ins for blobs. A layer that is given them in place of tensors records its operations."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from caffe_compat.graph import ops
from caffe_compat.schema.geometry import INPUT_GRIDS, Grids
from caffe_compat.schema.shapes import Shape


@dataclass(eq=False, repr=False)
class Call:
    """One use of an operation. Calls are numbered in the order in which they were made."""

    op: ops.Op
    inputs: Sequence[Symbol]
    outputs: list[Shape]
    number: int = field(default_factory=itertools.count().__next__)

    @property
    def cost(self) -> int:
        return self.op.cost([each.shape for each in self.inputs], self.outputs)


@dataclass(eq=False, repr=False)
class Symbol:
    """Takes `+`, `-`, `*` and `/` with another symbol, a number or a tensor of weights."""

    shape: Shape
    grids: Grids = INPUT_GRIDS
    # The call that makes it, and which of its outputs it is. An input of the network has none.
    call: Call | None = None
    index: int = 0
    # The blob that it was last stored in.
    blob: str = ""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _combined(self, kind: Literal["add", "sub", "mul", "truediv"], other: Any) -> Symbol:
        if not isinstance(other, int | float):
            return record(ops.Arithmetic(kind), self, other)[0]
        scale = other if kind == "mul" else 1 / other if kind == "truediv" else 1
        shift = other if kind == "add" else -other if kind == "sub" else 0
        with np.errstate(over="ignore"):
            return record(ops.Affine(np.float32(scale), np.float32(shift)), self)[0]

    def __add__(self, other: Any) -> Symbol:
        return self._combined("add", other)

    def __sub__(self, other: Any) -> Symbol:
        return self._combined("sub", other)

    def __mul__(self, other: Any) -> Symbol:
        return self._combined("mul", other)

    def __truediv__(self, other: Any) -> Symbol:
        return self._combined("truediv", other)

    __radd__, __rmul__ = __add__, __mul__


def record(op: ops.Op, *inputs: Any) -> list[Symbol]:
    """The operation's outputs. An input that is no symbol is a constant."""
    symbols = [each if isinstance(each, Symbol) else record(ops.Constant(each))[0] for each in inputs]
    call = Call(op, symbols, op.shapes(*(each.shape for each in symbols)))
    placed = [(each.shape, each.grids) for each in symbols]
    return [Symbol(shape, op.grids(placed, shape), call, index) for index, shape in enumerate(call.outputs)]


def calls_between(bottoms: Sequence[Symbol], tops: Sequence[Symbol]) -> list[Call]:
    """The calls that lead from those symbols to these, in order."""
    found: set[Call] = set()
    waiting = list(tops)
    while waiting:
        symbol = waiting.pop()
        if symbol.call and symbol.call not in found and symbol not in bottoms:
            found.add(symbol.call)
            waiting += symbol.call.inputs
    return sorted(found, key=lambda call: call.number)
