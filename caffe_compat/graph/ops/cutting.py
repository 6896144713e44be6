"""Operations that keep a part of a blob, or add a margin to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops.base import TO_THE_END, AlongAxis, Array, OnnxValue, OnnxWriter, Op
from caffe_compat.schema.geometry import Grids, Reach, Sizes, grids_through
from caffe_compat.schema.shapes import Shape, require_pictures, show_shape, with_length


@dataclass(frozen=True)
class Slice(AlongAxis):
    """From `start` up to `stop`, which counts from the far end if it is 0 or less."""

    start: int
    stop: int
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        stop = self.stop if self.stop > 0 else x[self.axis] + self.stop
        if not self.start < stop <= x[self.axis]:
            raise CaffeCompatError(f"cannot cut axis {self.axis} of {show_shape(x)} from {self.start} to {stop}")
        return [with_length(x, self.axis, stop - self.start)]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.slice(inputs[0], (self.start,), (self.stop or TO_THE_END,), [self.axis])

    def compute(self, xp: Any, x: Array) -> Array:
        return x[*[slice(None)] * self.axis, self.start : self.stop or None]


@dataclass(frozen=True)
class Split(AlongAxis):
    """Into `count` equal parts."""

    count: int
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        if x[self.axis] % self.count:
            raise CaffeCompatError(f"cannot cut axis {self.axis} of {show_shape(x)} into {self.count} equal parts")
        return [with_length(x, self.axis, x[self.axis] // self.count)] * self.count

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> Sequence[OnnxValue]:
        length = onnx.node("Div", onnx.sizes(inputs[0], self.axis, self.axis + 1), (self.count,))
        bounds = [onnx.node("Mul", length, (index,)) for index in range(self.count + 1)]
        return [onnx.slice(inputs[0], start, stop, [self.axis]) for start, stop in pairwise(bounds)]

    def compute(self, xp: Any, x: Array) -> list[Array]:
        length = x.shape[self.axis] // self.count
        return [Slice(self.axis, part * length, (part + 1) * length).compute(xp, x) for part in range(self.count)]


@dataclass(frozen=True)
class Trim(Op):
    """Cut so many rows and columns off each end."""

    before: Sizes
    after: Sizes
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        require_pictures(x)
        size = [length - a - b for length, a, b in zip(x[2:], self.before, self.after, strict=True)]
        if min(size) < 1:
            raise CaffeCompatError(f"cutting off {self.before} and {self.after} leaves nothing of {show_shape(x)}")
        return [(*x[:2], *size)]

    def reach(self, axis: int) -> Reach:
        return Reach(1, self.before[axis], self.before[axis], self.after[axis])

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.slice(inputs[0], self.before, tuple(-count or TO_THE_END for count in self.after), (2, 3))

    def compute(self, xp: Any, x: Array) -> Array:
        return x[:, :, self.before[0] : -self.after[0] or None, self.before[1] : -self.after[1] or None]


@dataclass(frozen=True)
class Crop(Op):
    """Cut the last `len(offsets)` axes of the first input to the second's size."""

    offsets: Sizes
    first_size_input = 1
    moves_only = True

    @property
    def mixes_samples(self) -> bool:
        return len(self.offsets) != 2

    def shapes(self, *inputs: Shape) -> list[Shape]:
        x, reference = inputs
        first = len(x) - len(self.offsets)
        if len(reference) != len(x):
            raise CaffeCompatError(f"the bottoms have {len(x)} and {len(reference)} axes")
        if any(offset + reference[axis] > x[axis] for axis, offset in enumerate(self.offsets, first)):
            where = f"{show_shape(x)} at offset {self.offsets}"
            raise CaffeCompatError(f"cannot cut the size of {show_shape(reference)} out of {where}")
        return [(*x[:first], *reference[first:])]

    def reach(self, axis: int) -> Reach | None:
        return None if self.mixes_samples else Reach(1, self.offsets[axis], self.offsets[axis])

    def grids(self, inputs: Sequence[tuple[Shape, Grids]], output: Shape) -> Grids:
        return grids_through(inputs[0][1], [Reach(1, offset, offset) for offset in (0, *self.offsets)[-2:]])

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        x, reference = inputs
        shape = onnx.shape(reference)
        axes = range(len(shape) - len(self.offsets), len(shape))
        stops = [size and size + offset for size, offset in zip(shape[axes.start :], self.offsets, strict=True)]
        if all(stops):
            return onnx.slice(x, self.offsets, stops, axes)
        # Two cuts and no arithmetic on sizes, which a GPU provider would hand to the CPU.
        if any(self.offsets):
            x = onnx.slice(x, self.offsets, (TO_THE_END,) * len(axes), axes)
        return onnx.slice(x, (0,) * len(axes), onnx.sizes(reference, axes.start, axes.stop), axes)

    def compute(self, xp: Any, x: Array, reference: Array) -> Array:
        lengths = reference.shape[-len(self.offsets) :]
        return x[..., *(slice(offset, offset + length) for offset, length in zip(self.offsets, lengths, strict=True))]


@dataclass(frozen=True)
class Pad(Op):
    """Add so many rows and columns of one value at each end."""

    before: Sizes
    after: Sizes
    value: float = 0.0
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        require_pictures(x)
        return [(*x[:2], *map(sum, zip(x[2:], self.before, self.after, strict=True)))]

    def reach(self, axis: int) -> Reach:
        return Reach(1, -self.before[axis], -self.before[axis])

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        return onnx.node("Pad", *inputs, (0, 0, *self.before, 0, 0, *self.after), float(self.value))


@dataclass(frozen=True)
class MirrorEdges(Op):
    """Mirror the last rows and columns until the size leaves `remainder` when divided by `multiple`."""

    multiple: int
    remainder: int
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        require_pictures(x)
        return [(*x[:2], *(length + (self.remainder - length) % self.multiple for length in x[2:]))]

    def grids(self, inputs: Sequence[tuple[Shape, Grids]], output: Shape) -> Grids:
        return inputs[0][1]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        # Pad cannot mirror more lines than the picture has.
        (x,) = inputs
        for axis in (2, 3):
            length = onnx.node("Squeeze", onnx.sizes(inputs[0], axis, axis + 1))
            # Runtimes differ on the remainder of a negative number.
            shifted = onnx.node("Add", length, self.multiple - 1 - self.remainder)
            added = onnx.node("Sub", self.multiple - 1, onnx.node("Mod", shifted, self.multiple))
            period = onnx.node("Add", length, length)
            phase = onnx.node("Mod", onnx.node("Range", 0, onnx.node("Add", length, added), 1), period)
            lines = onnx.node("Min", phase, onnx.node("Sub", onnx.node("Sub", period, 1), phase))
            x = onnx.node("Gather", x, lines, axis=axis)
        return x

    def compute(self, xp: Any, x: Array) -> Array:
        rows, columns = (
            np.pad(np.arange(old), (0, new - old), "symmetric")
            for old, new in zip(x.shape[2:], self.shapes(x.shape)[0][2:], strict=True)
        )
        return x[:, :, rows][:, :, :, columns]


@dataclass(frozen=True)
class RepeatLines(Op):
    """Repeat `count` more times the row and the column that lie `depth` pixels inside each side. Not for ONNX."""

    count: int
    depth: int
    moves_only = True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        return [(*x[:2], *(length + 2 * self.count for length in x[2:]))]

    def runs(self, size: int) -> list[tuple[slice, slice]]:
        """Along an axis: lines of the input, with the lines of the result that they fill."""
        near, far, count = self.depth, size - 1 - self.depth, self.count
        ends = [(near, near), (near + 1, near + 1 + count), (far, far + count), (far + 1, far + 1 + 2 * count)]
        bounds = pairwise([(0, 0), *ends, (size, size + 2 * count)])
        return [(slice(a, b), slice(to_a, to_b)) for (a, to_a), (b, to_b) in bounds]
