"""Operations that look along an axis."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from caffe_compat.graph.ops.base import AlongAxis, Array, OnnxValue, OnnxWriter, Op, Pointwise
from caffe_compat.schema.geometry import Reach
from caffe_compat.schema.shapes import Shape, require_pictures, with_length


@dataclass(frozen=True)
class Softmax(AlongAxis):
    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node("Softmax", *inputs, axis=self.axis)

    def compute(self, xp: Any, x: Array) -> Array:
        powers = xp.exp(x - xp.amax(x, axis=self.axis, keepdims=True))
        return powers / xp.sum(powers, axis=self.axis, keepdims=True)


@dataclass(frozen=True)
class Reduce(Op):
    """The axes stay, with length 1."""

    kind: Literal["sum", "mean", "max"]
    axes: tuple[int, ...]
    precision = "fp32"

    @property
    def mixes_samples(self) -> bool:
        return 0 in self.axes

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return [tuple(1 if axis in self.axes else length for axis, length in enumerate(inputs[0]))]

    def reach(self, axis: int) -> Reach | None:
        return Reach() if self.axes == (1,) else None

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.reduce(self.kind.capitalize(), inputs[0], self.axes)

    def compute(self, xp: Any, x: Array) -> Array:
        return getattr(xp, self.kind.replace("max", "amax"))(x, axis=self.axes, keepdims=True)


@dataclass(frozen=True)
class ArgMax(AlongAxis):
    """The index of the largest value, as a float. In a tie the last wins. The axis stays, with length 1."""

    precision = "fp32"
    discontinuous = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return [with_length(inputs[0], self.axis, 1)]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.cast(onnx.node("ArgMax", *inputs, axis=self.axis, select_last_index=1), np.float32)

    def compute(self, xp: Any, x: Array) -> Array:
        from_the_end = xp.argmax(xp.flip(x, (self.axis,)), axis=self.axis, keepdims=True)
        return xp.asarray(x.shape[self.axis] - 1 - from_the_end, dtype=x.dtype)


@dataclass(frozen=True)
class LRN(Pointwise):
    """x / (k + alpha * the mean square of `size` neighbouring channels) ^ beta."""

    size: int
    alpha: float
    beta: float
    k: float
    precision = "fp32"

    def shapes(self, *inputs: Shape) -> list[Shape]:
        require_pictures(*inputs)
        return [inputs[0]]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node("LRN", *inputs, size=self.size, alpha=self.alpha, beta=self.beta, bias=self.k)
