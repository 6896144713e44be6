"""Pooling, and putting maxima back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from caffe_compat.graph.ops.base import OnnxValue, OnnxWriter, Op
from caffe_compat.graph.ops.convolution import fitted, window_attributes
from caffe_compat.graph.ops.resizing import Resizing
from caffe_compat.schema.geometry import Reach, Window
from caffe_compat.schema.shapes import Shape, require_pictures, require_same_shapes


@dataclass(frozen=True)
class Pool(Op):
    """Without a window, the whole blob is one. Every window must hold a pixel.

    Pads take no part, except as zeros in a "padded mean". Its pads are the same at both ends, because ONNX Runtime's
    CUDA provider long ignored those at the far end.
    """

    kind: Literal["max", "mean", "padded mean"]
    window: Window | None

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        require_pictures(x)
        return [(*x[:2], *(fitted(self.window, x, self.window.positions(x[2:])) if self.window else (1, 1)))]

    def reach(self, axis: int) -> Reach | None:
        return self.window.reach(axis) if self.window else None

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        if self.window is None:
            return onnx.node("GlobalMaxPool" if self.kind == "max" else "GlobalAveragePool", *inputs)
        if self.kind == "max":
            return onnx.node("MaxPool", *inputs, **window_attributes(self.window))
        counts_pads = int(self.kind == "padded mean")
        return onnx.node("AveragePool", *inputs, count_include_pad=counts_pads, **window_attributes(self.window))


@dataclass(frozen=True)
class PoolWithIndices(Op):
    """Each window's maximum, and its place in the map as row * width + column. In a tie the first place wins."""

    window: Window
    precision = "fp32"
    discontinuous = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return Pool("max", self.window).shapes(*inputs) * 2

    def reach(self, axis: int) -> Reach:
        return self.window.reach(axis)

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> Sequence[OnnxValue]:
        (x,) = inputs
        y, indices = onnx.node("MaxPool", x, outputs=2, **window_attributes(self.window))
        # ONNX counts through the whole blob. OpenVINO would take a remainder in floats, which lose its last digits.
        samples, channels, rows, columns = (onnx.sizes(x, axis, axis + 1) for axis in range(4))
        maps = onnx.node("Range", 0, onnx.node("Squeeze", onnx.node("Mul", samples, channels), (0,)), 1)
        starts = onnx.node("Mul", maps, onnx.node("Mul", rows, columns))
        starts = onnx.node("Reshape", starts, onnx.node("Concat", samples, channels, (1, 1), axis=0))
        return y, onnx.cast(onnx.node("Sub", indices, starts), np.float32)


@dataclass(frozen=True)
class Unpool(Resizing):
    """Zeros, with each value of the first input at the index that the second gives. A third gives the size.

    `window` is that of the PoolWithIndices that made the indices, where that is known.
    """

    window: Window | None = None
    precision = "fp32"
    first_size_input = 2

    def shapes(self, *inputs: Shape) -> list[Shape]:
        require_same_shapes(*inputs[:2])
        return super().shapes(*inputs)

    def reach(self, axis: int) -> Reach | None:
        return self.window.transposed_reach(axis) if self.window else None

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        shape = self.onnx_shape(onnx, inputs)
        maps = (onnx.node("ConstantOfShape", shape), onnx.integers(inputs[1]), inputs[0])
        flat = (onnx.node("Reshape", each, (0, 0, -1)) for each in maps)
        return onnx.node("Reshape", onnx.node("ScatterElements", *flat, axis=2), shape)
