"""Layers that sum up an axis or pick from it."""

import math

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.activations import affine
from caffe_compat.layers.base import GraphLayer, Layer, require_positive
from caffe_compat.layers.combining import concatenated
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.shaping import reshaped
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.messages import enum_name
from caffe_compat.schema.shapes import Shape, canonical_axis


@built_in("Reduction")
class Reduction(GraphLayer):
    """Reduces all axes from `axis` on."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.reduction_param
        self.axis = canonical_axis(settings.axis, len(bottoms[0]))
        self.operation, self.coefficient = enum_name(settings, "operation"), settings.coeff

    def forward(self, x: Value) -> Value:
        if self.operation in ("ASUM", "SUMSQ"):
            x = apply(ops.Function("abs") if self.operation == "ASUM" else ops.Power(2), x)
        total = apply(ops.Reduce("mean" if self.operation == "MEAN" else "sum", tuple(range(self.axis, x.ndim))), x)
        return affine(apply(ops.Reshape((), self.axis, x.ndim), total), self.coefficient, 0)


@built_in("ArgMax")
class ArgMax(Layer):
    """The places of the largest values, along `axis` or in each whole item. In a tie the later place wins."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.argmax_param
        require_positive(settings, "top_k")
        self.count, self.with_values = settings.top_k, settings.out_max_val
        self.axis = canonical_axis(settings.axis, len(bottoms[0])) if settings.HasField("axis") else None

    def lowers(self) -> bool:
        return bool(self.count == 1)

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

    def forward(self, x: Value) -> Value:
        if self.axis is not None:
            values, places = self._best(x, self.axis)
            return values if self.with_values else places
        if not x.ndim:
            raise CaffeCompatError("needs a bottom with a batch axis")
        values, places = self._best(reshaped(x, 0, 1, -1), 2)
        found = concatenated((places, values)[: 1 + self.with_values], 1)
        return reshaped(found, 0, 0, 0, *[1] * (self.flat_rank(x.ndim) - 3))

    def _best(self, x: Value, axis: int) -> tuple[Value, Value]:
        x = x.detach() if isinstance(x, Tensor) else x
        if self.count == 1:
            return apply(ops.Reduce("max", (axis,)), x), apply(ops.ArgMax(axis), x)
        backwards = x.flip(axis)
        if torch.compiler.is_exporting():  # ONNX promises the earlier place in a tie, and torch's topk does not
            values, places = backwards.topk(self.count, axis)
        else:
            ranked = backwards.sort(dim=axis, descending=True, stable=True)
            values, places = (each.narrow(axis, 0, self.count) for each in ranked)
        return values, (x.shape[axis] - 1 - places).float()


@built_in("LegacyArgMax")
class LegacyArgMax(ArgMax):
    """Before late 2015, as in the HED fork, the top always had four axes."""

    def flat_rank(self, rank: int) -> int:
        return 4
