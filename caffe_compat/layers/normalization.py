"""Layers that scale values by a measure of their neighbours."""

from typing import Any

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.activations import affine
from caffe_compat.layers.base import GraphLayer, Layer
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.geometry import Window
from caffe_compat.schema.messages import enum_name
from caffe_compat.schema.shapes import Shape, canonical_axis, four_axes, require_pictures


@built_in("Softmax")
class Softmax(GraphLayer):
    def setup(self, *bottoms: Shape) -> None:
        self.axis = canonical_axis(self.spec.softmax_param.axis, len(bottoms[0]))

    def forward(self, x: Value) -> Value:
        return apply(ops.Softmax(self.axis), x)


@built_in("LRN")
class LRN(GraphLayer):
    preserves = "zeros"

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.lrn_param
        require_pictures(*bottoms)
        self.size, self.alpha, self.beta = settings.local_size, settings.alpha, settings.beta
        self.across = enum_name(settings, "norm_region") == "ACROSS_CHANNELS"
        self.k: float = settings.k
        if self.size % 2 == 0:
            raise CaffeCompatError(f"local_size must be odd, not {self.size}")

    def forward(self, x: Value) -> Value:
        if self.across:
            return apply(ops.LRN(self.size, self.alpha, self.beta, self.k), x)
        pads = (self.size // 2,) * 2
        mean = apply(ops.Pool("padded mean", Window((self.size,) * 2, (1, 1), pads, pads)), apply(ops.Power(2), x))
        return x * apply(ops.Power(-self.beta), affine(mean, self.alpha, 1))  # here Caffe ignores k


class _Standardize(torch.autograd.Function):
    """centred / (deviation + eps), with Caffe's gradient, which unlike the true one is finite for a constant map."""

    @staticmethod
    def forward(context: Any, centred: Tensor, eps: float) -> Tensor:
        divisor = centred.square().mean(-1, keepdim=True).sqrt() + eps
        y = centred / divisor
        context.save_for_backward(y, divisor)
        return y

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (y, divisor), (gradient,) = context.saved_tensors, gradients
        return (gradient - y * (y * gradient).mean(-1, keepdim=True)) / divisor, None


@built_in("MVN")
class MVN(Layer):
    """It has Caffe's gradient, which is not the exact one for a large `eps`."""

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
            rows = _Standardize.apply(rows, self.eps)  # type: ignore[no-untyped-call, unused-ignore]
        return rows.reshape(x.shape).to(x.dtype)


@built_in("Normalize", "NormalizeBBox")
class Normalize(GraphLayer):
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

    def forward(self, x: Value) -> Value:
        squares = apply(ops.Reduce("sum", self.axes), apply(ops.Power(2), x))
        return apply(ops.Affine(self.blobs[0], None), x / apply(ops.Function("sqrt"), squares + self.eps))
