"""Rounding, and the functions of angles."""

from dataclasses import dataclass
from typing import Any, Literal

from caffe_compat.graph.ops.base import Array, OnnxValue, OnnxWriter, Pointwise


@dataclass(frozen=True)
class Rounding(Pointwise):
    """ "round" takes a half to the even neighbour."""

    name: Literal["floor", "ceil", "round"]
    precision = "fp32"
    discontinuous = True

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node(self.name.capitalize(), *inputs)

    def compute(self, xp: Any, x: Array) -> Array:
        return getattr(xp, self.name)(x)


@dataclass(frozen=True)
class Trigonometric(Pointwise):
    """A circular or hyperbolic function or its inverse, by its name in NumPy."""

    name: str
    precision = "fp32"

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node(self.name.replace("arc", "a").capitalize(), *inputs)

    def compute(self, xp: Any, x: Array) -> Array:
        return getattr(xp, self.name)(x)
