"""Cutting the middle out of a picture."""

from dataclasses import dataclass
from typing import Any

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops.base import Array, OnnxValue, OnnxWriter, Op
from caffe_compat.schema.shapes import Shape, require_pictures, show_shape


@dataclass(frozen=True)
class CentredCrop(Op):
    """The middle of the first input, at the height and width of the second. An odd margin is wider at the far end."""

    first_size_input = 1
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        x, reference = inputs
        require_pictures(x, reference)
        if reference[2] > x[2] or reference[3] > x[3]:
            raise CaffeCompatError(f"cannot cut the size of {show_shape(reference)} out of {show_shape(x)}")
        return [(*x[:2], *reference[2:])]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        whole, kept = (onnx.sizes(each, 2, 4) for each in inputs)
        starts = onnx.node("Div", onnx.node("Sub", whole, kept), (2,))
        return onnx.slice(inputs[0], starts, onnx.node("Add", starts, kept), (2, 3))

    def compute(self, xp: Any, x: Array, reference: Array) -> Array:
        sizes = zip(x.shape[2:], reference.shape[2:], strict=True)
        return x[..., *(slice((whole - kept) // 2, (whole + kept) // 2) for whole, kept in sizes)]
