"""Layers that sum up an axis or pick from it."""

import math

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.activations import affine
from caffe_compat.layers.base import Layer, Shape, canonical_axis, require_positive
from caffe_compat.layers.indices import largest
from caffe_compat.layers.registry import register_layer
from caffe_compat.schema.messages import enum_name


@register_layer("Reduction")
class Reduction(Layer):
    """Reduces all axes from `axis` on."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.reduction_param
        self.axis = canonical_axis(settings.axis, len(bottoms[0]))
        self.operation, self.coefficient = enum_name(settings, "operation"), settings.coeff

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [bottoms[0][: self.axis]]

    def forward(self, x: Tensor) -> Tensor:
        x, axes = x.float(), tuple(range(self.axis, x.ndim))
        x = x.abs() if self.operation == "ASUM" else x.square() if self.operation == "SUMSQ" else x
        return affine(x.mean(axes) if self.operation == "MEAN" else x.sum(axes), self.coefficient, 0)


@register_layer("ArgMax")
class ArgMax(Layer):
    """The places of the largest values, along `axis` or in each whole item. In a tie the later place wins."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.argmax_param
        require_positive(settings, "top_k")
        self.count, self.with_values = settings.top_k, settings.out_max_val
        self.axis = canonical_axis(settings.axis, len(bottoms[0])) if settings.HasField("axis") else None

    def flat_rank(self, rank: int) -> int:
        return max(rank, 3)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (shape,) = bottoms
        choices = math.prod(shape[1:]) if self.axis is None else shape[self.axis]
        if self.count > choices or not shape:
            raise CaffeCompatError(f"top_k is {self.count}, but there are only {choices} values to choose from")
        if self.axis is None:
            return [(shape[0], 1 + self.with_values, self.count, *[1] * (self.flat_rank(len(shape)) - 3))]
        return [(*shape[: self.axis], self.count, *shape[self.axis + 1 :])]

    def forward(self, x: Tensor) -> Tensor:
        if self.axis is not None:
            values, places = self._best(x, self.axis)
            return values if self.with_values else places
        values, places = self._best(x.reshape(x.shape[0], 1, -1), 2)
        found = torch.cat((places, values), 1) if self.with_values else places
        return found.reshape(*found.shape, *[1] * (self.flat_rank(x.ndim) - 3))

    def _best(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        backwards = x.detach().flip(axis)
        values, places = backwards.max(axis, keepdim=True) if self.count == 1 else largest(backwards, self.count, axis)
        return values, (x.shape[axis] - 1 - places).float()


@register_layer("LegacyArgMax")
class LegacyArgMax(ArgMax):
    """Before late 2015, as in the HED fork, the top always had four axes."""

    def flat_rank(self, rank: int) -> int:
        return 4
