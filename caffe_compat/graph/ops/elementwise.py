"""Operations on each value by itself."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops.base import Array, OnnxValue, OnnxWriter, Op, Pointwise, per_channel
from caffe_compat.schema.geometry import Grids
from caffe_compat.schema.shapes import Shape, require_channels, require_same_shapes, show_shape


@dataclass(frozen=True, eq=False)
class Affine(Pointwise):
    """scale * x + shift, where both are scalars or have a value for each channel."""

    scale: Array
    shift: Array

    def shapes(self, *inputs: Shape) -> list[Shape]:
        for channels in (self.shift if self.scale is None else self.scale).shape:
            require_channels(inputs[0], channels)
        return [inputs[0]]

    def with_arrays(self, convert: Callable[[Array], Array]) -> Affine:
        if self.scale is None:
            return Affine(np.ones(self.shift.shape, np.float32), convert(self.shift))
        shift = np.zeros(self.scale.shape, np.float32) if self.shift is None else convert(self.shift)
        return Affine(convert(self.scale), shift)

    def for_channels(self, count: int) -> Affine:
        return self.with_arrays(lambda values: np.full(count, values, np.float32))

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        (x,), rank = inputs, len(onnx.shape(inputs[0]))
        x = onnx.node("Mul", x, per_channel(self.scale, rank)) if (self.scale != 1).any() else x
        return onnx.node("Add", x, per_channel(self.shift, rank)) if self.shift.any() else x

    def compute(self, xp: Any, x: Array) -> Array:
        return x * per_channel(self.scale, x.ndim) + per_channel(self.shift, x.ndim)


@dataclass(frozen=True)
class Relu(Pointwise):
    negative_slope: float = 0.0

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        slope = float(self.negative_slope)
        return onnx.node("LeakyRelu", *inputs, alpha=slope) if slope else onnx.node("Relu", *inputs)


@dataclass(frozen=True, eq=False)
class PRelu(Pointwise):
    """Negative values are multiplied by `slopes`: a scalar, or a value for each channel."""

    slopes: Array

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return Affine(self.slopes, None).shapes(*inputs)

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        if self.slopes.size == 1:
            return Relu(self.slopes.item()).to_onnx(onnx, *inputs)
        return onnx.node("PRelu", *inputs, per_channel(self.slopes, len(onnx.shape(inputs[0]))))


@dataclass(frozen=True)
class Sigmoid(Pointwise):
    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node("Sigmoid", *inputs)


@dataclass(frozen=True)
class Function(Pointwise):
    """One that NumPy, torch and ONNX all have under this name."""

    name: Literal["abs", "exp", "floor", "log", "sqrt", "tanh"]
    precision = "fp32"

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node(self.name.capitalize(), *inputs)

    def compute(self, xp: Any, x: Array) -> Array:
        return getattr(xp, self.name)(x)


@dataclass(frozen=True)
class Power(Pointwise):
    exponent: float
    precision = "fp32"

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        (x,) = inputs
        return onnx.node("Mul", x, x) if self.exponent == 2 else onnx.node("Pow", x, float(self.exponent))

    def compute(self, xp: Any, x: Array) -> Array:
        return x**self.exponent


@dataclass(frozen=True)
class Clip(Pointwise):
    low: float | None
    high: float | None

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        low = -np.inf if self.low is None else self.low
        return onnx.node("Clip", *inputs, float(low), float(np.inf if self.high is None else self.high))

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.clip(x, self.low, self.high)


@dataclass(frozen=True)
class Step(Pointwise):
    """1 above the threshold, and otherwise 0."""

    threshold: float
    precision = "fp32"
    discontinuous = True

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.cast(onnx.node("Greater", *inputs, float(self.threshold)), np.float32)

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.asarray(x > self.threshold, dtype=x.dtype)


@dataclass(frozen=True)
class Combine(Pointwise):
    """Any number of inputs of one shape. In a tie, the gradient of "max" goes to the earliest."""

    kind: Literal["sum", "product", "max"]

    def shapes(self, *inputs: Shape) -> list[Shape]:
        require_same_shapes(*inputs)
        return [inputs[0]]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        kind = {"sum": "Add", "product": "Mul", "max": "Max"}[self.kind]
        return reduce(lambda a, b: onnx.node(kind, a, b), inputs)

    def compute(self, xp: Any, *inputs: Array) -> Array:
        return reduce({"sum": xp.add, "product": xp.multiply, "max": xp.maximum}[self.kind], inputs)


@dataclass(frozen=True)
class Arithmetic(Pointwise):
    """Two inputs, which broadcast as in NumPy."""

    kind: Literal["add", "sub", "mul", "truediv"]

    def shapes(self, *inputs: Shape) -> list[Shape]:
        axes = list(zip_longest(*map(reversed, inputs), fillvalue=1))
        if any(a != b and 1 not in (a, b) for a, b in axes):
            raise CaffeCompatError(f"the shapes {show_shape(*inputs)} do not go together")
        return [tuple(map(max, reversed(axes)))]

    def grids(self, inputs: Sequence[tuple[Shape, Grids]], output: Shape) -> Grids:
        return Op().grids(inputs, output)

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node(self.kind.removeprefix("true").capitalize(), *inputs)

    def compute(self, xp: Any, a: Array, b: Array) -> Array:
        return getattr(operator, self.kind)(a, b)
