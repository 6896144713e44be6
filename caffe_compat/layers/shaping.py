"""Layers that move values without changing them."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer, Layer, Sink, require_positive
from caffe_compat.layers.combining import axis_or_legacy_dim
from caffe_compat.layers.index_guard import guarded_indices
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.geometry import MAX_WINDOW
from caffe_compat.schema.shapes import Shape, canonical_axis, four_axes, require_sound_shape, show_shape


def reshaped(x: Value, *dims: int) -> Value:
    """A 0 keeps that axis's length, and a -1 takes what is left."""
    return apply(ops.Reshape(dims, 0, x.ndim), x)


def with_four_axes(x: Value) -> Value:
    return x if x.ndim == 4 else apply(ops.Reshape(four_axes(x.shape)[x.ndim :], x.ndim, x.ndim), x)


class Rearranging(GraphLayer):
    """A layer that is one operation, which `setup` makes."""

    op: ops.Op

    def forward(self, x: Value) -> Value:
        return apply(self.op, x)


@built_in("Reshape")
class Reshape(Rearranging):
    def setup(self, *bottoms: Shape) -> None:
        settings, rank = self.spec.reshape_param, len(bottoms[0])
        dims = tuple(settings.shape.dim)
        start = settings.axis if settings.axis >= 0 else rank + settings.axis + 1
        end = rank if settings.num_axes == -1 else start + settings.num_axes
        if not 0 <= start <= end <= rank:
            raise CaffeCompatError(f"axis {settings.axis} and num_axes {settings.num_axes} do not fit {rank} axes")
        require_sound_shape("the top", [abs(dim) or 1 for dim in dims])
        if dims.count(-1) > 1 or min(dims, default=0) < -1:
            raise CaffeCompatError("each dim is a size, or 0 to keep the bottom's, and one at most is -1")
        if 0 in dims[rank - start :]:
            raise CaffeCompatError(f"a dim of 0 copies an axis that {show_shape(bottoms[0])} lacks")
        self.op = ops.Reshape(dims, start, end)


@built_in("Flatten")
class Flatten(Rearranging):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.flatten_param
        start, end = (canonical_axis(axis, len(bottoms[0])) for axis in (settings.axis, settings.end_axis))
        if start > end:
            raise CaffeCompatError(f"axis {settings.axis} comes after end_axis {settings.end_axis}")
        self.op = ops.Reshape((-1,), start, end + 1)


@built_in("Permute")
class Permute(Rearranging):
    """SSD's. Axes that `order` leaves out follow as they were."""

    def setup(self, *bottoms: Shape) -> None:
        given, rank = list(self.spec.permute_param.order), len(bottoms[0])
        order = given + [axis for axis in range(rank) if axis not in given]
        if len(order) != rank:
            raise CaffeCompatError(f"order must name axes below {rank}, each once")
        self.op = ops.Transpose(tuple(order))


@built_in("Tile")
class Tile(Rearranging):
    def setup(self, *bottoms: Shape) -> None:
        settings, rank = self.spec.tile_param, len(bottoms[0])
        require_positive(settings, "tiles")
        self.op = ops.Tile(canonical_axis(settings.axis, rank), settings.tiles)


@built_in("Reverse")
class Reverse(Rearranging):
    """CTPN's."""

    def setup(self, *bottoms: Shape) -> None:
        self.op = ops.Reverse(canonical_axis(self.spec.reverse_param.axis, len(bottoms[0])))


def shuffled_channels(shape: Shape, groups: int) -> ops.Take:
    """Takes the first channel of each group, then the second of each, and so on."""
    if len(shape) < 2 or shape[1] % groups or shape[1] > MAX_WINDOW:
        raise CaffeCompatError(f"cannot divide the channels of {show_shape(shape)} into {groups} groups")
    order = np.arange(shape[1]).reshape(groups, -1).T
    return ops.Take(1, tuple(order.ravel().tolist()), shape[1])


@built_in("ShuffleChannel")
class ShuffleChannel(Rearranging):
    """ShuffleNet's."""

    def setup(self, *bottoms: Shape) -> None:
        require_positive(self.spec.shuffle_channel_param, "group")
        self.op = shuffled_channels(bottoms[0], self.spec.shuffle_channel_param.group)


@built_in("Slice")
class Slice(GraphLayer):
    tops = (1, None)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.slice_param
        self.axis = axis_or_legacy_dim(settings, "slice_dim", len(bottoms[0]))
        self.points, self.pieces = list(settings.slice_point), len(self.spec.top)
        if self.points and len(self.points) != self.pieces - 1:
            raise CaffeCompatError(f"{self.pieces} tops need {self.pieces - 1} slice_points, not {len(self.points)}")
        if 0 in self.points:
            raise CaffeCompatError(f"cannot cut axis {self.axis} at {self.points}")

    def forward(self, x: Value) -> Value:
        if not self.points:
            return apply(ops.Split(self.axis, self.pieces), x)
        return [apply(ops.Slice(self.axis, *bounds), x) for bounds in itertools.pairwise([0, *self.points, 0])]


@built_in("Split")
class Split(GraphLayer):
    preserves = "values"
    tops = (1, None)

    def forward(self, x: Value) -> tuple[Value, ...]:
        return (x,) * len(self.spec.top)


@built_in("Silence")
class Silence(Sink):
    """Uses up its bottoms, so that they are not outputs, unless the network has no other."""

    # Some deploy files silence their own result, and the user reads that blob.
    shows_bottoms = "if there is no other"


@built_in("BatchReindex")
class BatchReindex(Layer):
    bottoms = (2, 2)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shape, indices = bottoms
        if len(indices) != 1 or not shape:
            raise CaffeCompatError(f"needs a batch and one axis of indices, not {', '.join(map(show_shape, bottoms))}")
        return [(*indices, *shape[1:])]

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, guarded_indices(indices, x.shape[0], "index"))


@built_in("Filter")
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
