"""Products of two blobs."""

from dataclasses import dataclass
from typing import Any

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops.base import Array, OnnxValue, OnnxWriter, Op
from caffe_compat.schema.shapes import Shape, show_shape


@dataclass(frozen=True)
class MatMul(Op):
    """A matrix times a matrix, or times each of a stack of them."""

    precision = "fp32"

    @property
    def mixes_samples(self) -> bool:
        return True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (rows, inner), (*stack, other, columns) = inputs
        if inner != other:
            raise CaffeCompatError(f"cannot multiply {show_shape(*inputs)}")
        return [(*stack, rows, columns)]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node("MatMul", *inputs)

    def compute(self, xp: Any, a: Array, b: Array) -> Array:
        return a @ b
