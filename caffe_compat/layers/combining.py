"""Layers that join several blobs into one."""

from functools import reduce

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.activations import affine
from caffe_compat.layers.base import Layer, Shape, canonical_axis, require_same_shapes, show_shape
from caffe_compat.layers.registry import register_layer
from caffe_compat.schema.messages import Message, enum_name


def axis_or_legacy_dim(settings: Message, legacy: str, rank: int) -> int:
    if settings.HasField("axis") and settings.HasField(legacy):
        raise CaffeCompatError(f"give axis or {legacy}, not both")
    return canonical_axis(getattr(settings, legacy) if settings.HasField(legacy) else settings.axis, rank)


@register_layer("Concat")
class Concat(Layer):
    bottoms = (1, None)

    def setup(self, *bottoms: Shape) -> None:
        self.axis = axis_or_legacy_dim(self.spec.concat_param, "concat_dim", len(bottoms[0]))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        before, after = bottoms[0][: self.axis], bottoms[0][self.axis + 1 :]
        if any(shape != (*before, *shape[self.axis :][:1], *after) or shape == before for shape in bottoms):
            shown = ", ".join(map(show_shape, bottoms))
            raise CaffeCompatError(f"the bottoms may differ on axis {self.axis} only, but they are {shown}")
        return [(*before, sum(shape[self.axis] for shape in bottoms), *after)]

    def forward(self, *bottoms: Tensor) -> Tensor:
        return torch.cat(bottoms, self.axis)


@register_layer("Eltwise")
class Eltwise(Layer):
    """One bottom is allowed, as in the FlowNet fork, which scales a blob that way."""

    bottoms = (1, None)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.eltwise_param
        self.operation = enum_name(settings, "operation")
        self.coefficients: list[float] = list(settings.coeff) or [1.0] * len(bottoms)
        if len(self.coefficients) != len(bottoms):
            raise CaffeCompatError(f"coeff has {len(self.coefficients)} values for {len(bottoms)} bottoms")
        if self.operation != "SUM" and set(self.coefficients) != {1}:
            raise CaffeCompatError(f"coeff applies to the operation SUM only, not to {self.operation}")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_same_shapes(*bottoms)
        return [bottoms[0]]

    def forward(self, *bottoms: Tensor) -> Tensor:
        require_same_shapes(*bottoms)
        if self.operation == "PROD":
            return reduce(torch.mul, bottoms)
        if self.operation == "MAX":
            return self._largest(bottoms)
        total = affine(bottoms[0], self.coefficients[0], 0)
        for blob, coefficient in zip(bottoms[1:], self.coefficients[1:], strict=True):
            total = total.add(blob, alpha=coefficient) if coefficient != 1 else total + blob
        return total

    @staticmethod
    def _largest(blobs: tuple[Tensor, ...]) -> Tensor:
        if not (torch.is_grad_enabled() and any(blob.requires_grad for blob in blobs)):
            return reduce(torch.maximum, blobs)
        # In a tie torch would split the gradient. Caffe prefers the second bottom, then the first, then the others.
        return reduce(lambda best, blob: torch.where(blob > best, blob, best), (*blobs[1::-1], *blobs[2:]))


@register_layer("Axpy")
class Axpy(Layer):
    """a * x + y, where a has one value for each image and channel, as in squeeze-and-excitation."""

    bottoms = (3, 3)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        a, x, y = bottoms
        require_same_shapes(x, y)
        if len(x) < 2 or a[:2] != x[:2] or set(a[2:]) - {1}:
            raise CaffeCompatError(f"the first bottom must be NxCx1x1 for {show_shape(x)}, not {show_shape(a)}")
        return [x]

    def forward(self, a: Tensor, x: Tensor, y: Tensor) -> Tensor:
        require_same_shapes(x, y)
        return torch.addcmul(y, a.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), x)


@register_layer("MaxSelection")
class MaxSelection(Layer):
    """Selection fusion: the largest of mask times prediction over the streams.

    The first bottom holds one linear mask for each stream, (N, S, H, W). The others are the streams' logits, as S
    blobs of (N, 1, H, W) or one of (N, S, H, W). The top is a logit, (N, 1, H, W).
    """

    bottoms = (2, None)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        masks, *predictions = bottoms
        fused = (*masks[:1], 1, *masks[2:])
        fitting = all(len(shape) > 1 and (shape[0], 1, *shape[2:]) == fused for shape in bottoms)
        if not fitting or sum(shape[1] for shape in predictions) != masks[1]:
            shown = ", ".join(map(show_shape, predictions))
            raise CaffeCompatError(f"the masks, {show_shape(masks)}, need one prediction a channel, not {shown}")
        return [fused]

    def forward(self, masks: Tensor, *predictions: Tensor) -> Tensor:
        logits = torch.cat(predictions, 1)
        require_same_shapes(masks, logits)
        return (masks * logits).amax(1, keepdim=True)
