"""Layers that scale values by a measure of their neighbours."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import (
    Layer,
    SameShape,
    Shape,
    canonical_axis,
    four_axes,
    plus_tiny,
    require_channels,
    require_pictures,
)
from caffe_compat.layers.registry import register_layer
from caffe_compat.schema.messages import enum_name


@register_layer("Softmax")
class Softmax(SameShape):
    def setup(self, *bottoms: Shape) -> None:
        self.axis = canonical_axis(self.spec.softmax_param.axis, len(bottoms[0]))

    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(self.axis)


@register_layer("LRN")
class LRN(SameShape):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.lrn_param
        require_pictures(*bottoms)
        self.size, self.alpha, self.beta = settings.local_size, settings.alpha, settings.beta
        self.across = enum_name(settings, "norm_region") == "ACROSS_CHANNELS"
        self.k = settings.k if self.across else 1.0  # as in Caffe
        if self.size % 2 == 0:
            raise CaffeCompatError(f"local_size must be odd, not {self.size}")

    def forward(self, x: Tensor) -> Tensor:
        squares, reach = x.float().square(), self.size // 2
        if self.across:
            rows = squares.flatten(2)[:, None]
            mean = functional.avg_pool2d(rows, (self.size, 1), 1, (reach, 0)).reshape(x.shape)
        else:
            mean = functional.avg_pool2d(squares, self.size, 1, reach)
        scale: Tensor = self.k + self.alpha * mean
        if self.beta == 0.75:  # nearly always, and roots are several times quicker than a power
            root = scale.sqrt()
            return (x / (root * root.sqrt())).to(x.dtype)
        return (x * scale.pow(-self.beta)).to(x.dtype)


class _Standardize(torch.autograd.Function):
    """centred / (deviation + eps), with Caffe's gradient, which unlike the true one is finite for a constant map."""

    @staticmethod
    def forward(context: Any, centred: Tensor, eps: float) -> Tensor:
        divisor = plus_tiny(centred.square().mean(-1, keepdim=True).sqrt(), eps)
        y = centred / divisor
        context.save_for_backward(y, divisor)
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (y, divisor), (gradient,) = context.saved_tensors, gradients
        return (gradient - y * (y * gradient).mean(-1, keepdim=True)) / divisor, None


@register_layer("MVN")
class MVN(Layer):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.mvn_param
        self.kept_axes = 1 if settings.across_channels else 2
        self.eps: float | None = settings.eps if settings.normalize_variance else None

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [four_axes(bottoms[0])]

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(four_axes(x.shape))
        rows = x.float().reshape(*x.shape[: self.kept_axes], -1)
        rows = rows - rows.mean(-1, keepdim=True)
        if self.eps is not None:
            rows = _Standardize.apply(rows, self.eps)  # type: ignore[no-untyped-call]
        return rows.reshape(x.shape).to(x.dtype)


@register_layer("Normalize", "NormalizeBBox")
class Normalize(Layer):
    """SSD's: unit length over the channels, or over a whole image, times a learned scale."""

    def setup(self, *bottoms: Shape) -> None:
        spec = self.spec
        settings = spec.normalize_bbox_param if spec.HasField("normalize_bbox_param") else spec.norm_param
        rank = len(bottoms[0])
        if rank < 2:
            raise CaffeCompatError("needs a bottom of at least two axes")
        self.axes, self.eps = tuple(range(1, rank if settings.across_spatial else 2)), settings.eps
        shape = () if settings.channel_shared else bottoms[0][1:2]
        self.add_blob(shape, settings.scale_filler if settings.HasField("scale_filler") else 1.0)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        for channels in self.blobs[0].shape:
            require_channels(bottoms[0], channels)
        return [bottoms[0]]

    def forward(self, x: Tensor) -> Tensor:
        length = plus_tiny(x.float().square().sum(self.axes, keepdim=True), self.eps).sqrt()
        scale: Tensor = self.blobs[0].reshape(-1, *[1] * (x.ndim - 2))
        return (x / length * scale).to(x.dtype)
