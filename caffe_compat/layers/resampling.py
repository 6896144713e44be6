"""The FlowNet fork's ways to resize: Resample, Downsample and Accum."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, require_positive
from caffe_compat.layers.registry import built_in
from caffe_compat.schema.geometry import MAX_WINDOW, Grids, Reach, grids_through
from caffe_compat.schema.messages import enum_name
from caffe_compat.schema.shapes import Shape, require_pictures

Kernel = Callable[[Tensor], Tensor]


def rounded_up(length: int, multiple: int) -> int:
    return (length + multiple - 1) // multiple * multiple


def number(value: int, like: Tensor) -> Tensor:
    """A size as a tensor, so that an export computes with it at run time."""
    return torch.full((), value, dtype=torch.float32, device=like.device)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    near = distance.square() * (1.5 * distance - 2.5) + 1
    far = distance * (distance * (2.5 - 0.5 * distance) - 4) + 2
    return torch.where(distance <= 1, near, far * (distance < 2))


def _filtered_rows(x: Tensor, places: Tensor, kernel: Kernel, width: Tensor, reach: int) -> Tensor:
    """Each new row is the weighted mean of the rows up to `reach` from its place, as far as they exist."""
    rows = places.floor()[:, None] + torch.arange(1 - reach, reach + 1, device=x.device)
    weights = kernel((rows - places[:, None]).abs() / width) * ((rows >= 0) & (rows < x.shape[2]))
    sums = weights.sum(1, keepdim=True)
    weights = weights / torch.where(sums == 0, 1, sums)
    return (x[:, :, rows.long().clamp(0, x.shape[2] - 1)] * weights[..., None]).sum(3)


@built_in("Resample")
class Resample(Layer):
    """To `height` and `width`, by `factor`, or to the last bottom's size rounded up to the two multiples.

    It has NEAREST, LINEAR and CUBIC. Like FlowNet's fork, it centres each axis with the other's step, a shift of under
    a pixel when the two differ. Unlike the fork, it has a gradient.
    """

    bottoms = (1, 2)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.resample_param
        self.method, self.antialias = enum_name(settings, "type"), settings.antialias
        if self.method == "AREA":
            raise CaffeCompatError("type AREA is not supported, as in the FlowNet fork")
        require_positive(settings, "factor", "height_multiple", "width_multiple")
        self.multiples = (settings.height_multiple, settings.width_multiple)
        self.fixed, self.factor = (settings.height, settings.width), settings.factor
        if (any(self.fixed) or self.factor != 1) and (len(bottoms) == 2 or self.multiples != (1, 1)):
            raise CaffeCompatError("a second bottom or the multiples replace height, width and factor")
        if any(self.fixed) and (not all(self.fixed) or self.factor != 1):
            raise CaffeCompatError("give both height and width, or a factor")

    def _size(self, reference: Sequence[int]) -> Shape:
        if self.factor != 1:
            above, below = self.factor.as_integer_ratio()
            return tuple(length * above // below for length in reference[2:])
        return self.fixed if all(self.fixed) else tuple(map(rounded_up, reference[2:], self.multiples, strict=True))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_pictures(*bottoms)
        return [(*bottoms[0][:2], *self._size(bottoms[-1]))]

    def top_grids(self, bottoms: Sequence[tuple[Shape, Grids]], top: Shape) -> Grids:
        if any(self.fixed) or self.multiples != (1, 1) or self.factor > MAX_WINDOW:
            return None
        step = 1 / Fraction(self.factor)
        return grids_through(bottoms[-1][1], [Reach(step, 0, step - 1)] * 2)  # the edges coincide

    def forward(self, *bottoms: Tensor) -> Tensor:
        x, size = bottoms[0], self._size(bottoms[-1].shape)
        if not torch.compiler.is_exporting() and size == x.shape[2:]:
            return x
        steps = [number(old, x) / number(new, x) for old, new in zip(x.shape[2:], size, strict=True)]
        softens = ((steps[0] > 1) | (steps[1] > 1)) if self.antialias else None
        kernel, support = (_cubic, 2) if self.method == "CUBIC" else (_triangle, 1)
        y = x
        # The fork centres each axis with the other's step. Trained weights have seen that, so it stays.
        for length, step, other in zip(size, steps, steps[::-1], strict=True):
            places = torch.arange(length, device=x.device) * step + other / 2 - 0.5
            if self.method == "NEAREST":
                y = y.index_select(2, (places + 0.5).floor().long().clamp(0, y.shape[2] - 1))
            elif softens is None:
                y = _filtered_rows(y, places, kernel, number(1, x), support)
            else:
                reach = support * ((y.shape[2] + length - 1) // length)
                y = _filtered_rows(y, places, kernel, torch.where(softens, step, 1), reach)
            y = y.transpose(2, 3)
        return y.to(x.dtype)


@built_in("Downsample")
class Downsample(Layer):
    """Shrinks true flow to a prediction's size, with the corners in place. It skips NaN, unless over a third is NaN."""

    bottoms = (1, 2)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.downsample_param
        if len(bottoms) == 1:
            require_positive(settings, "top_height", "top_width")
        elif settings.top_height or settings.top_width:
            raise CaffeCompatError("a second bottom replaces top_height and top_width")
        self.fixed: Shape = (settings.top_height, settings.top_width)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_pictures(*bottoms)
        return [(*bottoms[0][:2], *(bottoms[1][2:] if len(bottoms) == 2 else self.fixed))]

    def top_grids(self, bottoms: Sequence[tuple[Shape, Grids]], top: Shape) -> Grids:
        return super().top_grids(bottoms[-1:], top)

    def forward(self, x: Tensor, *reference: Tensor) -> Tensor:
        known = ~x.isnan()
        y = torch.cat((torch.where(known, x.float(), 0), known.float()), 1)
        for length in reference[0].shape[2:] if reference else self.fixed:
            gaps: Any = torch.sym_max(length - 1, 1)
            step = number(y.shape[2] - 1, x) / number(gaps, x)
            places = torch.arange(length, device=x.device) * step
            y = _filtered_rows(y, places, _triangle, step.clamp(min=1e-6), y.shape[2] // gaps + 1).transpose(2, 3)
        total, share = y[:, : x.shape[1]], y[:, x.shape[1] :]
        return torch.where(1 - share > share / 2, torch.nan, total / share.clamp(min=0.5))


@built_in("Accum")
class Accum(Layer):
    """Enlarges its bottoms to one size, with the corners in place, and concatenates them."""

    bottoms = (1, None)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.accum_param
        self.joined = len(bottoms) - settings.have_reference
        self.asked, self.multiple = (settings.top_height, settings.top_width), settings.size_divisible_by
        if not self.joined:
            raise CaffeCompatError("with have_reference it needs at least two bottoms")

    def _size(self, shapes: Sequence[Sequence[int]]) -> Shape:
        if self.joined < len(shapes):
            return tuple(shapes[-1][2:])
        height: Any = shapes[0][2]  # a symbol while exporting
        width: Any = shapes[0][3]
        for shape in shapes[1:]:
            height, width = torch.sym_max(height, shape[2]), torch.sym_max(width, shape[3])
        asked = tuple(rounded_up(length, self.multiple) for length in (height, width)) if self.multiple else self.asked
        # The fork takes the size that is asked for only if it is larger on both axes.
        larger: Any = torch.sym_max(0, torch.sym_min(1, torch.sym_min(asked[0] - height, asked[1] - width)))
        return height + larger * (asked[0] - height), width + larger * (asked[1] - width)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_pictures(*bottoms)
        joined = bottoms[: self.joined]
        if len({shape[0] for shape in joined}) > 1:
            raise CaffeCompatError("the bottoms' batch sizes differ")
        return [(joined[0][0], sum(shape[1] for shape in joined), *self._size(bottoms))]

    def forward(self, *bottoms: Tensor) -> Tensor:
        size = self._size([x.shape for x in bottoms])
        parts = [functional.interpolate(x, size, mode="bilinear", align_corners=True) for x in bottoms[: self.joined]]
        return torch.cat(parts, 1)
