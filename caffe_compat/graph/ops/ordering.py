"""Operations that put values in another order."""

import math
from dataclasses import dataclass
from typing import Any

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops.base import AlongAxis, Array, OnnxValue, OnnxWriter, Op
from caffe_compat.schema.geometry import Sizes
from caffe_compat.schema.shapes import Shape, show_shape, with_length


@dataclass(frozen=True)
class Take(AlongAxis):
    """The entries at `indices` of an axis that is `length` long."""

    indices: tuple[int, ...]
    length: int
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        if x[self.axis : self.axis + 1] != (self.length,):
            raise CaffeCompatError(f"axis {self.axis} of {show_shape(x)} must be {self.length} long")
        return [with_length(x, self.axis, len(self.indices))]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node("Gather", *inputs, tuple(self.indices), axis=self.axis)

    def compute(self, xp: Any, x: Array) -> Array:
        return x[*[slice(None)] * self.axis, list(self.indices)]


@dataclass(frozen=True)
class Reverse(AlongAxis):
    moves_only = True

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        length = onnx.node("Squeeze", onnx.sizes(inputs[0], self.axis, self.axis + 1), (0,))
        backwards = onnx.node("Sub", length, onnx.node("Add", onnx.node("Range", 0, length, 1), (1,)))
        return onnx.node("Gather", *inputs, backwards, axis=self.axis)

    def compute(self, xp: Any, x: Array) -> Array:
        return xp.flip(x, (self.axis,))


@dataclass(frozen=True)
class ReshapeLike(Op):
    """The first input in the second's shape, with each axis multiplied by `times` and divided by `over`."""

    times: Sizes = (1, 1, 1, 1)
    over: Sizes = (1, 1, 1, 1)
    first_size_input = 1
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        x, like = inputs
        target = tuple(size * times // over for size, times, over in zip(like, self.times, self.over, strict=False))
        if len(like) != len(self.times) or math.prod(target) != math.prod(x):
            raise CaffeCompatError(f"the axes of {show_shape(like)} must be multiples of {show_shape(self.over)}")
        return [target]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        x, like = inputs
        sizes = onnx.node("Mul", onnx.sizes(like, 0, len(self.times)), tuple(self.times))
        return onnx.node("Reshape", x, onnx.node("Div", sizes, tuple(self.over)))

    def compute(self, xp: Any, x: Array, like: Array) -> Array:
        return x.reshape(self.shapes(x.shape, like.shape)[0])
