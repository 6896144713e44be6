"""The operations that rewrites understand. Blobs are (N, C, H, W) wherever an operation has rows and columns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.signature import Shape

Floats = NDArray[np.float32]
# One value for the rows and one for the columns.
Pair = tuple[int, ...]


def _require(condition: bool, problem: str, *shapes: Shape) -> None:
    if not condition:
        raise CaffeCompatError(f"{problem}: {', '.join('x'.join(map(str, shape)) for shape in shapes)}")


def _resized(shape: Shape, channels: int, size: Pair) -> list[Shape]:
    _require(min(size) > 0, "the input is too small", shape)
    return [(shape[0], channels, *size)]


@dataclass(frozen=True)
class Sliding:
    """A window that slides over a padded blob. It stops where it no longer fits."""

    kernel: Pair
    stride: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)
    dilation: Pair = (1, 1)

    @property
    def extent(self) -> Pair:
        return tuple(dilation * (kernel - 1) + 1 for kernel, dilation in zip(self.kernel, self.dilation, strict=True))

    def positions(self, size: Pair) -> Pair:
        padded = map(sum, zip(size, self.before, self.after, strict=True))
        return tuple((n - k) // s + 1 for n, k, s in zip(padded, self.extent, self.stride, strict=True))


POINT = Sliding((1, 1))


class Op:
    def shapes(self, *inputs: Shape) -> list[Shape]:
        """The outputs' shapes, or a CaffeCompatError if the inputs do not suit."""
        return [inputs[0]]


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """`weight` is (outputs, inputs / groups, rows, columns). A second input is added before any rectifying."""

    weight: Floats
    bias: Floats
    window: Sliding = POINT
    groups: int = 1
    rectified: bool = False

    def shapes(self, *inputs: Shape) -> list[Shape]:
        x, *addends = inputs
        _require(x[1] == self.weight.shape[1] * self.groups, "the channels do not match the weights", x)
        result = _resized(x, len(self.weight), self.window.positions(x[2:]))
        return Combine("sum").shapes(*result, *addends)


@dataclass(frozen=True, eq=False)
class Deconv(Op):
    """`weight` is (inputs, outputs / groups, rows, columns). Its window has no pads: a Trim stands for those."""

    weight: Floats
    bias: Floats
    window: Sliding
    groups: int = 1

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        _require(x[1] == len(self.weight), "the channels do not match the weights", x)
        size = tuple((n - 1) * s + k for n, s, k in zip(x[2:], self.window.stride, self.window.extent, strict=True))
        return _resized(x, len(self.bias), size)


@dataclass(frozen=True, eq=False)
class Dense(Op):
    """All axes after the first, times a `weight` of (outputs, inputs)."""

    weight: Floats
    bias: Floats

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        _require(math.prod(x[1:]) == self.weight.shape[1], "the size does not match the weights", x)
        return [(x[0], len(self.weight))]


@dataclass(frozen=True)
class Pool(Op):
    """Pads take no part, except as zeros in a "padded mean". Without a window, the whole blob is one."""

    kind: Literal["max", "mean", "padded mean"]
    window: Sliding | None

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        return _resized(x, x[1], self.window.positions(x[2:]) if self.window else (1, 1))


@dataclass(frozen=True)
class Enlarge(Op):
    """Surround with one pixel of zeros, then enlarge bilinearly.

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
        return _resized(x, x[1], tuple((n + 2) * self.factor for n in x[2:]))


@dataclass(frozen=True)
class Shuffle(Op):
    """Each run of factor * factor channels becomes a square of pixels in one channel."""

    factor: int

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        return _resized(x, x[1] // self.factor**2, tuple(n * self.factor for n in x[2:]))


@dataclass(frozen=True)
class Trim(Op):
    """Cut so many rows and columns off each end."""

    before: Pair
    after: Pair

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        return _resized(x, x[1], tuple(n - a - b for n, a, b in zip(x[2:], self.before, self.after, strict=True)))


@dataclass(frozen=True)
class Stretch(Op):
    """Repeat `count` more times the row and the column that lie `depth` pixels inside each side."""

    count: int
    depth: int

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        return _resized(x, x[1], tuple(n + 2 * self.count for n in x[2:]))

    def runs(self, size: int) -> list[tuple[slice, slice]]:
        """Along an axis: lines of the input, with the lines of the result that they fill."""
        near, far, count = self.depth, size - 1 - self.depth, self.count
        ends = [(near, near), (near + 1, near + 1 + count), (far, far + count), (far + 1, far + 1 + 2 * count)]
        bounds = pairwise([(0, 0), *ends, (size, size + 2 * count)])
        return [(slice(a, b), slice(to_a, to_b)) for (a, to_a), (b, to_b) in bounds]


@dataclass(frozen=True)
class Crop(Op):
    """Cut the last `len(offsets)` axes of the first input to the second's size."""

    offsets: tuple[int, ...]

    def shapes(self, *inputs: Shape) -> list[Shape]:
        x, reference = inputs
        first = len(x) - len(self.offsets)
        fits = (offset + reference[axis] <= x[axis] for axis, offset in enumerate(self.offsets, first))
        _require(all(fits), f"the crop at {self.offsets} does not fit", x, reference)
        return [x[:first] + reference[first:]]

    def index(self, reference: Shape) -> tuple[slice, ...]:
        """The part of the first input that is kept."""
        first = len(reference) - len(self.offsets)
        cuts = (slice(offset, offset + reference[axis]) for axis, offset in enumerate(self.offsets, first))
        return (*[slice(None)] * first, *cuts)


@dataclass(frozen=True)
class Channels(Op):
    """The channels from `start` up to `stop`, of `total`."""

    start: int
    stop: int
    total: int

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        _require(x[1] == self.total, f"expected {self.total} channels", x)
        return [(x[0], self.stop - self.start, *x[2:])]


@dataclass(frozen=True, eq=False)
class Affine(Op):
    """A scale and a shift for each channel."""

    scale: Floats
    shift: Floats

    def shapes(self, *inputs: Shape) -> list[Shape]:
        _require(inputs[0][1] == len(self.scale), "the channels do not match the weights", *inputs)
        return [inputs[0]]


@dataclass(frozen=True, eq=False)
class Rectify(Op):
    """Negative values are multiplied by the slope: one for all channels, or one each."""

    slopes: Floats

    def shapes(self, *inputs: Shape) -> list[Shape]:
        _require(len(self.slopes) == 1 or len(self.slopes) == inputs[0][1], "wrong number of channels", *inputs)
        return [inputs[0]]


@dataclass(frozen=True)
class Sigmoid(Op):
    pass


@dataclass(frozen=True)
class Softmax(Op):
    axis: int


@dataclass(frozen=True)
class Combine(Op):
    kind: Literal["sum", "product", "max"]

    def shapes(self, *inputs: Shape) -> list[Shape]:
        _require(len(set(inputs)) == 1, "the shapes differ", *inputs)
        return [inputs[0]]


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def shapes(self, *inputs: Shape) -> list[Shape]:
        others = {(shape[: self.axis], shape[self.axis + 1 :]) for shape in inputs}
        _require(len(others) == 1, f"the shapes may differ only on axis {self.axis}", *inputs)
        front, back = others.pop()
        return [(*front, sum(shape[self.axis] for shape in inputs), *back)]


@dataclass(frozen=True, eq=False)
class Opaque(Op):
    """Any other layer. It runs, and exports, as the torch module that it is."""

    layer: Any
    top_shapes: Callable[..., list[Shape]]

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return self.top_shapes(*inputs)


def per_channel(values: Any, rank: int) -> Any:
    """An array or tensor, shaped to run along axis 1 of a blob."""
    return values.reshape(-1, *[1] * (rank - 2))
