"""The operations of vision transformers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops.base import Array, OnnxValue, OnnxWriter, Op, Pointwise
from caffe_compat.graph.ops.elementwise import Affine
from caffe_compat.schema.geometry import Sizes
from caffe_compat.schema.shapes import Shape, require_pictures, show_shape


@dataclass(frozen=True)
class Gelu(Pointwise):
    """x times the normal distribution function of x."""

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        (x,) = inputs
        share = onnx.node("Add", onnx.node("Erf", onnx.node("Div", x, math.sqrt(2))), 1.0)
        return onnx.node("Mul", onnx.node("Mul", x, share), 0.5)


@dataclass(frozen=True, eq=False)
class LayerNorm(Pointwise):
    """Gives each pixel's channels a mean of 0 and a variance of 1, and then scales and shifts each channel."""

    scale: Array
    shift: Array
    eps: float
    precision = "fp32"

    def shapes(self, *inputs: Shape) -> list[Shape]:
        require_pictures(*inputs)
        return Affine(self.scale, self.shift).shapes(*inputs)

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        centred = onnx.node("Sub", *inputs, onnx.reduce("Mean", inputs[0], (1,)))
        variance = onnx.reduce("Mean", onnx.node("Mul", centred, centred), (1,))
        y = onnx.node("Div", centred, onnx.node("Sqrt", onnx.node("Add", variance, float(self.eps))))
        return onnx.node("Add", onnx.node("Mul", y, self.scale[:, None, None]), self.shift[:, None, None])


@dataclass(frozen=True)
class Attention(Op):
    """Scaled dot-product attention within windows, whose far ends are padded with zeros.

    The first input holds the queries, at `query_stride`. The second has the keys' channels and then the values'.
    With `fit_windows`, the windows are as many but as small as may be.
    """

    heads: int
    window: int
    fit_windows: bool = False
    query_stride: int = 1
    precision = "reduced"

    def windows(self, size: Sizes) -> tuple[Sizes, Sizes]:
        """For keys of that size: how many windows lie along each axis, and their sides."""
        counts = tuple(-(-length // self.window) for length in size)
        fitted = tuple(-(-length // count) for length, count in zip(size, counts, strict=True))
        return counts, fitted if self.fit_windows else (self.window,) * 2

    def shapes(self, *inputs: Shape) -> list[Shape]:
        require_pictures(*inputs)
        queries, (batch, channels, *size) = inputs
        if queries != (batch, channels // 2, *(-(-length // self.query_stride) for length in size)):
            raise CaffeCompatError(f"the queries do not match the keys and values: {show_shape(*inputs)}")
        return [queries]

    def cost(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
        return 2 * math.prod(outputs[0]) * math.prod(self.windows(inputs[1][2:])[1])

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        node, (queries, memory) = onnx.node, inputs
        channels = onnx.shape(queries)[1]
        assert channels
        depth, size = channels // self.heads, onnx.sizes(memory, 2, 4)

        def divided_up(length: OnnxValue, divisor: Any) -> OnnxValue:
            return node("Div", node("Sub", node("Add", length, divisor), (1,)), divisor)

        def joined(*parts: Any) -> OnnxValue:
            return node("Concat", *parts, axis=0)

        counts = divided_up(size, (self.window,))
        sides = divided_up(size, counts) if self.fit_windows else node("Identity", (self.window,) * 2)
        query_sides = node("Div", sides, (self.query_stride,))

        def in_windows(x: OnnxValue, size: OnnxValue, sides: OnnxValue) -> OnnxValue:
            """(samples and heads, windows down, windows across, depth, pixels)."""
            padded = node("Pad", x, joined((0,) * 6, node("Sub", node("Mul", counts, sides), size)))
            split = node("Reshape", padded, joined((-1, depth), node("Gather", joined(counts, sides), (0, 2, 1, 3))))
            return node("Reshape", node("Transpose", split, perm=(0, 2, 4, 1, 3, 5)), (0, 0, 0, depth, -1))

        q = in_windows(node("Mul", queries, depth**-0.5), onnx.sizes(queries, 2, 4), query_sides)
        k, v = (in_windows(onnx.slice(memory, (n,), (n + channels,), [1]), size, sides) for n in (0, channels))
        shares = node("Softmax", node("MatMul", node("Transpose", q, perm=(0, 1, 2, 4, 3)), k), axis=-1)
        y = node("MatMul", shares, node("Transpose", v, perm=(0, 1, 2, 4, 3)))
        y = node("Transpose", node("Reshape", y, joined((0, 0, 0), query_sides, (depth,))), perm=(0, 5, 1, 3, 2, 4))
        y = node("Reshape", y, joined((-1, channels), node("Mul", counts, query_sides)))
        return onnx.slice(y, (0, 0), onnx.sizes(queries, 2, 4), (2, 3))
