"""Layers that move values without changing them."""

import itertools
import math

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, canonical_axis, require_positive, require_sound_shape, show_shape
from caffe_compat.layers.combining import axis_or_legacy_dim
from caffe_compat.layers.indices import checked_indices
from caffe_compat.layers.registry import register_layer


@register_layer("Reshape")
class Reshape(Layer):
    def setup(self, *bottoms: Shape) -> None:
        settings, rank = self.spec.reshape_param, len(bottoms[0])
        self.dims: list[int] = list(settings.shape.dim)
        self.start = settings.axis if settings.axis >= 0 else rank + settings.axis + 1
        self.end = rank if settings.num_axes == -1 else self.start + settings.num_axes
        if not 0 <= self.start <= self.end <= rank:
            raise CaffeCompatError(f"axis {settings.axis} and num_axes {settings.num_axes} do not fit {rank} axes")
        require_sound_shape("the top", [abs(dim) or 1 for dim in self.dims])
        if self.dims.count(-1) > 1 or min(self.dims, default=0) < -1:
            raise CaffeCompatError("each dim is a size, or 0 to keep the bottom's, and one at most is -1")
        if 0 in self.dims[rank - self.start :]:
            raise CaffeCompatError(f"a dim of 0 copies an axis that {show_shape(bottoms[0])} lacks")

    def _target(self, shape: Shape) -> list[int]:
        middle = (dim or shape[self.start + index] for index, dim in enumerate(self.dims))
        return [*shape[: self.start], *middle, *shape[self.end :]]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        target, count = self._target(bottoms[0]), math.prod(bottoms[0])
        top = tuple(count // max(1, -math.prod(target)) if size == -1 else size for size in target)
        if math.prod(top) != count:
            raise CaffeCompatError(f"cannot reshape {show_shape(bottoms[0])} to {show_shape(target)}")
        return [top]

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self._target(tuple(x.shape)))


@register_layer("Flatten")
class Flatten(Layer):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.flatten_param
        self.start, self.end = (canonical_axis(axis, len(bottoms[0])) for axis in (settings.axis, settings.end_axis))
        if self.start > self.end:
            raise CaffeCompatError(f"axis {settings.axis} comes after end_axis {settings.end_axis}")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (shape,) = bottoms
        return [(*shape[: self.start], math.prod(shape[self.start : self.end + 1]), *shape[self.end + 1 :])]

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(self.start, self.end)


@register_layer("Permute")
class Permute(Layer):
    """SSD's. Axes that `order` leaves out follow as they were."""

    def setup(self, *bottoms: Shape) -> None:
        given, rank = list(self.spec.permute_param.order), len(bottoms[0])
        self.order: list[int] = given + [axis for axis in range(rank) if axis not in given]
        if len(self.order) != rank:
            raise CaffeCompatError(f"order must name axes below {rank}, each once")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [tuple(bottoms[0][axis] for axis in self.order)]

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.order)


@register_layer("Tile")
class Tile(Layer):
    def setup(self, *bottoms: Shape) -> None:
        settings, rank = self.spec.tile_param, len(bottoms[0])
        require_positive(settings, "tiles")
        self.repeats = [settings.tiles if axis == canonical_axis(settings.axis, rank) else 1 for axis in range(rank)]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [tuple(size * repeats for size, repeats in zip(bottoms[0], self.repeats, strict=True))]

    def forward(self, x: Tensor) -> Tensor:
        return x.repeat(self.repeats)


@register_layer("Slice")
class Slice(Layer):
    tops = (1, None)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.slice_param
        self.axis = axis_or_legacy_dim(settings, "slice_dim", len(bottoms[0]))
        self.points, self.pieces = list(settings.slice_point), len(self.spec.top)
        if self.points and len(self.points) != self.pieces - 1:
            raise CaffeCompatError(f"{self.pieces} tops need {self.pieces - 1} slice_points, not {len(self.points)}")

    def _lengths(self, length: int) -> list[int]:
        if not self.points:
            return [length // self.pieces] * self.pieces
        return [end - start for start, end in itertools.pairwise([0, *self.points, length])]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (shape,) = bottoms
        lengths = self._lengths(shape[self.axis])
        if min(lengths) < 1 or sum(lengths) != shape[self.axis]:
            how = f"at {self.points}" if self.points else f"into {self.pieces} equal parts"
            raise CaffeCompatError(f"cannot cut axis {self.axis} of {show_shape(shape)} {how}")
        return [(*shape[: self.axis], length, *shape[self.axis + 1 :]) for length in lengths]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.split_with_sizes(self._lengths(x.shape[self.axis]), self.axis))


@register_layer("Split")
class Split(Layer):
    tops = (1, None)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [bottoms[0]] * len(self.spec.top)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x,) * len(self.spec.top)


@register_layer("Silence")
class Silence(Layer):
    """Uses up its bottoms, so that they are not outputs."""

    bottoms = (1, None)
    tops = (0, 0)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return []

    def forward(self, *bottoms: Tensor) -> tuple[()]:
        return ()


@register_layer("BatchReindex")
class BatchReindex(Layer):
    bottoms = (2, 2)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shape, indices = bottoms
        if len(indices) != 1 or not shape:
            raise CaffeCompatError(f"needs a batch and one axis of indices, not {', '.join(map(show_shape, bottoms))}")
        return [(*indices, *shape[1:])]

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, checked_indices(indices, x.shape[0], "index"))


@register_layer("Filter")
class Filter(Layer):
    """Keeps the items for which the last bottom is not 0. The declared shapes are those when all are kept."""

    bottoms = (2, None)
    tops = (1, None)
    sizes_vary = True

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if any(shape[:1] != (math.prod(bottoms[-1]),) for shape in bottoms):
            raise CaffeCompatError(f"the last bottom needs one value an item: {', '.join(map(show_shape, bottoms))}")
        return list(bottoms[:-1])

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, ...]:
        kept = torch.nonzero(bottoms[-1].flatten())[:, 0]
        return tuple(blob.index_select(0, kept) for blob in bottoms[:-1])
