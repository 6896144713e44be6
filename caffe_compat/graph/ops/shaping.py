"""Operations that rearrange values, and those that make values from sizes or from nothing."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops.base import AlongAxis, Array, OnnxValue, OnnxWriter, Op
from caffe_compat.schema.shapes import Shape, show_shape, with_length


@dataclass(frozen=True)
class Reshape(Op):
    """`dims` replace the axes from `start` up to `stop`. A 0 keeps the input's length, and a -1 takes what is left."""

    dims: tuple[int, ...]
    start: int
    stop: int
    moves_only = True

    @property
    def mixes_samples(self) -> bool:
        return self.start == 0 and self.dims[:1] != (0,)

    def _target(self, shape: tuple[Any, ...]) -> list[Any]:
        middle = (dim or shape[self.start + index] for index, dim in enumerate(self.dims))
        return [*shape[: self.start], *middle, *shape[self.stop :]]

    def shapes(self, *inputs: Shape) -> list[Shape]:
        target, count = self._target(inputs[0]), math.prod(inputs[0])
        result = tuple(count // max(1, -math.prod(target)) if size == -1 else size for size in target)
        if math.prod(result) != count:
            raise CaffeCompatError(f"cannot reshape {show_shape(inputs[0])} to {show_shape(target)}")
        return [result]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        (x,), shape = inputs, onnx.shape(inputs[0])
        # ONNX's 0 keeps a length too, but only on an axis that has not moved.
        target = tuple(size or 0 for size in self._target(shape))
        if all(shape[self.stop :]) or len(target) == len(shape):
            return onnx.node("Reshape", x, target)
        front, back = target[: self.start + len(self.dims)], onnx.sizes(x, self.stop, len(shape))
        return onnx.node("Reshape", x, onnx.node("Concat", front, back, axis=0) if front else back)

    def compute(self, xp: Any, x: Array) -> Array:
        return x.reshape(self._target(x.shape))


@dataclass(frozen=True)
class Align(Op):
    """The first input, ready to broadcast over the second, whose axes from `axis` on it must match exactly."""

    axis: int
    first_size_input = 1
    moves_only = True

    @property
    def mixes_samples(self) -> bool:
        return self.axis != 0

    def shapes(self, *inputs: Shape) -> list[Shape]:
        operand, x = inputs
        if x[self.axis : self.axis + len(operand)] != operand:
            raise CaffeCompatError(f"{show_shape(operand)} does not match {show_shape(x)} from axis {self.axis} on")
        return [(*operand, *[1] * (len(x) - self.axis - len(operand)))]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        own, full = (len(onnx.shape(each)) for each in inputs)
        added = tuple(range(own, full - self.axis))
        return onnx.node("Unsqueeze", inputs[0], added) if added else inputs[0]

    def compute(self, xp: Any, operand: Array, x: Array) -> Array:
        return operand.reshape((*operand.shape, *[1] * (x.ndim - self.axis - operand.ndim)))


@dataclass(frozen=True)
class Transpose(Op):
    order: tuple[int, ...]
    moves_only = True

    @property
    def mixes_samples(self) -> bool:
        return self.order[:1] != (0,)

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return [tuple(inputs[0][axis] for axis in self.order)]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node("Transpose", *inputs, perm=self.order)

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.moveaxis(x, self.order, tuple(range(x.ndim)))


@dataclass(frozen=True)
class Concat(AlongAxis):
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        others = with_length(inputs[0], self.axis, 0)
        if any(len(shape) <= self.axis or with_length(shape, self.axis, 0) != others for shape in inputs):
            shown = show_shape(*inputs)
            raise CaffeCompatError(f"the bottoms may differ on axis {self.axis} only, but they are {shown}")
        return [with_length(others, self.axis, sum(shape[self.axis] for shape in inputs))]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node("Concat", *inputs, axis=self.axis)

    def compute(self, xp: Any, *inputs: Array) -> Array:
        return xp.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Tile(AlongAxis):
    count: int
    moves_only = True

    def _repeats(self, rank: int) -> Shape:
        return with_length((1,) * rank, self.axis, self.count)

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return [with_length(inputs[0], self.axis, inputs[0][self.axis] * self.count)]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node("Tile", *inputs, self._repeats(len(onnx.shape(inputs[0]))))

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.tile(x, self._repeats(x.ndim))


@dataclass(frozen=True, eq=False)
class Constant(Op):
    values: Array

    @property
    def mixes_samples(self) -> bool:
        return True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return [tuple(self.values.shape)]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.constant(self.values, np.float32)

    def compute(self, xp: Any) -> Array:
        return self.values


@dataclass(frozen=True)
class Length(Op):
    """The length of one of the input's axes, as a blob of one float."""

    axis: int
    precision = "fp32"
    first_size_input = 0

    @property
    def mixes_samples(self) -> bool:
        return True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return [(1,)]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.cast(onnx.sizes(inputs[0], self.axis, self.axis + 1), np.float32)

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.ones_like(x[(0,) * x.ndim][None], dtype=xp.float32) * x.shape[self.axis]


@dataclass(frozen=True)
class Range(Length):
    """0, 1, 2 and so on, as long as one of the input's axes."""

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return [(inputs[0][self.axis],)]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        length = onnx.node("Squeeze", onnx.sizes(inputs[0], self.axis, self.axis + 1), (0,))
        return onnx.cast(onnx.node("Range", 0, length, 1), np.float32)

    def compute(self, xp: Any, x: Array) -> Array:
        line = x[with_length((0,) * x.ndim, self.axis, slice(None))]  # type: ignore[arg-type]
        return xp.cumsum(xp.ones_like(line, dtype=xp.float32), 0) - 1
