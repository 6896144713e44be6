"""Products with a matrix of weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops.base import Array, OnnxValue, OnnxWriter, Op
from caffe_compat.graph.ops.shaping import Reshape
from caffe_compat.schema.geometry import POINT, Reach, Sizes, Window
from caffe_compat.schema.shapes import Shape, require_channels, require_pictures, require_same_shapes, show_shape


def window_attributes(window: Window, **more: Any) -> dict[str, Any]:
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": window.before + window.after} | more


def fitted(window: Window, shape: Shape, size: Sizes) -> Sizes:
    """`size`, which the window gives on a blob of that shape, unless it is empty."""
    if min(size, default=1) < 1:
        pad = f" with pad {show_shape(window.before)}" if any(window.before) else ""
        raise CaffeCompatError(f"the kernel {show_shape(window.extent)}{pad} does not fit {show_shape(shape)}")
    return size


@dataclass(frozen=True, eq=False)
class Linear(Op):
    weight: Array
    bias: Array
    precision = "reduced"

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def cost(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
        return math.prod(outputs[0]) * math.prod(self.weight.shape[1:])

    def with_arrays(self, convert: Callable[[Array], Array]) -> Self:
        bias = np.zeros(self.outputs, np.float32) if self.bias is None else convert(self.bias)
        return replace(self, weight=convert(self.weight), bias=bias)


@dataclass(frozen=True, eq=False)
class Conv(Linear):
    """`weight` is (outputs, inputs / groups, rows, columns). A second input is added before the `relu`."""

    window: Window = POINT
    groups: int = 1
    relu: bool = False

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    def shapes(self, *inputs: Shape) -> list[Shape]:
        x, *addends = inputs
        require_pictures(x)
        require_channels(x, self.weight.shape[1] * self.groups)
        result = (x[0], self.outputs, *fitted(self.window, x, self.window.positions(x[2:])))
        require_same_shapes(result, *addends)
        return [result]

    def reach(self, axis: int) -> Reach:
        return self.window.reach(axis)

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        settings = window_attributes(self.window, group=self.groups, dilations=self.window.dilation)
        y = onnx.node("Conv", inputs[0], self.weight, self.bias, **settings)
        y = onnx.node("Add", y, inputs[1]) if len(inputs) > 1 else y
        return onnx.node("Relu", y) if self.relu else y


@dataclass(frozen=True, eq=False)
class Deconv(Linear):
    """`weight` is (inputs, outputs / groups, rows, columns). In a graph its window has no pads: a Trim follows."""

    window: Window
    groups: int = 1

    @property
    def outputs(self) -> int:
        return int(self.weight.shape[1] * self.groups)

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        require_pictures(x)
        require_channels(x, len(self.weight))
        return [(x[0], self.outputs, *fitted(self.window, x, self.window.covered(x[2:])))]

    def cost(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
        return super().cost(outputs, inputs)

    def reach(self, axis: int) -> Reach:
        return self.window.transposed_reach(axis)

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        settings = window_attributes(self.window, group=self.groups, dilations=self.window.dilation)
        return onnx.node("ConvTranspose", *inputs, self.weight, self.bias, **settings)


@dataclass(frozen=True, eq=False)
class Dense(Linear):
    """All axes from `axis` on, times a `weight` of (outputs, inputs)."""

    axis: int = 1

    @property
    def mixes_samples(self) -> bool:
        return self.axis == 0

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,), count = inputs, self.weight.shape[1]
        if math.prod(x[self.axis :]) != count:
            raise CaffeCompatError(
                f"its weights take {count} values from axis {self.axis} on, but the bottom is {show_shape(x)}"
            )
        return [(*x[: self.axis], self.outputs)]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        (x,), rank = inputs, len(onnx.shape(inputs[0]))
        if self.axis == 1:
            rows = x if rank == 2 else onnx.node("Flatten", x, axis=1)
            return onnx.node("Gemm", rows, self.weight, self.bias, transB=1)
        rows = Reshape((-1,), self.axis, rank).to_onnx(onnx, x)
        return onnx.node("Add", onnx.node("MatMul", rows, self.weight.T), self.bias)

    def compute(self, xp: Any, x: Array) -> Array:
        return x.reshape(*x.shape[: self.axis], -1) @ self.weight.T + self.bias
