"""Operations that change the number of rows and columns without weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from caffe_compat.graph.ops.base import OnnxValue, OnnxWriter, Op
from caffe_compat.schema.geometry import Grids, Reach, Sizes, Window, grids_through
from caffe_compat.schema.shapes import Shape, require_pictures


@dataclass(frozen=True)
class SizeRule:
    """A length n becomes (n + lead) // shrink * zoom + extra. With a zoom of 0, `extra` is a fixed size."""

    zoom: Sizes
    extra: Sizes = (0, 0)
    shrink: int = 1
    lead: int = 0

    def __call__(self, size: Sizes) -> Sizes:
        axes = zip(size, self.zoom, self.extra, strict=True)
        return tuple((length + self.lead) // self.shrink * zoom + extra for length, zoom, extra in axes)


@dataclass(frozen=True)
class Resizing(Op):
    """The output's size follows from the first input's by `rule`. Without one, it is the last input's."""

    rule: SizeRule | None

    def shapes(self, *inputs: Shape) -> list[Shape]:
        require_pictures(*inputs)
        return [(*inputs[0][:2], *(self.rule(inputs[0][2:]) if self.rule else inputs[-1][2:]))]

    def grids(self, inputs: Sequence[tuple[Shape, Grids]], output: Shape) -> Grids:
        if self.rule is None:
            return inputs[-1][1]
        if not all(self.rule.zoom):
            return None
        if self.rule.lead:  # the first pixels coincide
            return grids_through(inputs[0][1], [Reach(Fraction(self.rule.shrink, zoom)) for zoom in self.rule.zoom])
        squares = Window(self.rule.zoom, self.rule.zoom)
        return grids_through(inputs[0][1], [squares.transposed_reach(axis) for axis in (0, 1)])

    def onnx_shape(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> OnnxValue:
        size = onnx.sizes(inputs[0 if self.rule else -1], 2, 4)
        if rule := self.rule:
            shrunk = onnx.node("Div", onnx.node("Add", size, (rule.lead,)), (rule.shrink,))
            size = onnx.node("Add", onnx.node("Mul", shrunk, rule.zoom), rule.extra)
        return onnx.node("Concat", onnx.sizes(inputs[0], 0, 2), size, axis=0)


@dataclass(frozen=True)
class Resize(Resizing):
    """ "nearest" repeats each pixel `zoom` times. "linear" interpolates, and keeps the corner pixels in place."""

    method: Literal["nearest", "linear"]
    first_size_input = 1

    def reach(self, axis: int) -> Reach | None:
        repeats = self.rule and self.method == "nearest"
        return Window(self.rule.zoom, self.rule.zoom).transposed_reach(axis) if self.rule and repeats else None

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        if self.rule and self.method == "nearest":
            scales = onnx.constant((1, 1, *self.rule.zoom), np.float32)
            rounding: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return onnx.node("Resize", inputs[0], None, scales, **rounding)
        settings: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        return onnx.node("Resize", inputs[0], None, None, self.onnx_shape(onnx, inputs), **settings)


@dataclass(frozen=True)
class Upsample(Op):
    """Surround with one pixel of zeros, then enlarge bilinearly, as a Deconvolution with that kernel does.

    If `centred`, each pixel becomes a square around its centre. Otherwise it is the first pixel of its square.
    """

    factor: int
    centred: bool

    @property
    def origin(self) -> float:
        """Where the first pixel of a square lies, in the input's pixels from the one that it belongs to."""
        return 0.5 / self.factor - 0.5 if self.centred else 0

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        return [(*x[:2], *((length + 2) * self.factor for length in x[2:]))]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        padded = onnx.node("Pad", *inputs, (0, 0, 1, 1) * 2)
        scales = onnx.constant((1, 1, self.factor, self.factor), np.float32)
        places = "half_pixel" if self.centred else "asymmetric"
        return onnx.node("Resize", padded, None, scales, mode="linear", coordinate_transformation_mode=places)


@dataclass(frozen=True)
class DepthToSpace(Op):
    """Each run of factor * factor channels becomes a square of pixels in one channel."""

    factor: int
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        return [(x[0], x[1] // self.factor**2, *(length * self.factor for length in x[2:]))]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node("DepthToSpace", *inputs, blocksize=self.factor, mode="CRD")
