"""Layers that map each value on its own."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import SameShape, Shape, require_channels
from caffe_compat.layers.registry import register_layer
from caffe_compat.schema.messages import Message


def affine(x: Tensor, scale: float, shift: float) -> Tensor:
    """scale * x + shift, without the steps that change nothing."""
    x = x if scale == 1 else x * scale
    return x + shift if shift else x


def _log_of_base(settings: Message) -> float:
    if settings.base == -1:
        return 1.0
    if not settings.base > 0 or settings.base == 1:
        raise CaffeCompatError(f"base must be above 0 and not 1, or -1 for e, but it is {settings.base:g}")
    return math.log(settings.base)


@register_layer("ReLU")
class ReLU(SameShape):
    def setup(self, *bottoms: Shape) -> None:
        self.slope: float = self.spec.relu_param.negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(x, self.slope) if self.slope else x.relu()


@register_layer("PReLU")
class PReLU(SameShape):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.prelu_param
        if len(bottoms[0]) < 2:
            raise CaffeCompatError("needs a bottom of at least two axes")
        shape = () if settings.channel_shared else bottoms[0][1:2]
        self.add_blob(shape, settings.filler if settings.HasField("filler") else 0.25)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        for channels in self.blobs[0].shape:
            require_channels(bottoms[0], channels)
        return [bottoms[0]]

    def forward(self, x: Tensor) -> Tensor:
        return functional.prelu(x, self.blobs[0].reshape(-1).to(x.dtype))


@register_layer("ELU")
class ELU(SameShape):
    def setup(self, *bottoms: Shape) -> None:
        self.alpha: float = self.spec.elu_param.alpha

    def forward(self, x: Tensor) -> Tensor:
        return functional.elu(x, self.alpha)


@register_layer("Sigmoid")
class Sigmoid(SameShape):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()


@register_layer("Swish")
class Swish(SameShape):
    def setup(self, *bottoms: Shape) -> None:
        self.beta: float = self.spec.swish_param.beta

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(x) if self.beta == 1 else x * (x * self.beta).sigmoid()


@register_layer("TanH")
class TanH(SameShape):
    def forward(self, x: Tensor) -> Tensor:
        return x.tanh()


@register_layer("AbsVal")
class AbsVal(SameShape):
    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


@register_layer("BNLL")
class BNLL(SameShape):
    def forward(self, x: Tensor) -> Tensor:
        return functional.softplus(x)


@register_layer("Clip")
class Clip(SameShape):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.clip_param
        if not settings.IsInitialized():
            raise CaffeCompatError("clip_param needs both min and max")
        self.low: float = settings.min
        self.high: float = settings.max

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)


@register_layer("Threshold")
class Threshold(SameShape):
    def setup(self, *bottoms: Shape) -> None:
        self.threshold: float = self.spec.threshold_param.threshold

    def forward(self, x: Tensor) -> Tensor:
        return (x > self.threshold).to(x.dtype)


@register_layer("Power")
class Power(SameShape):
    """(scale * x + shift) ^ power."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.power_param
        self.power, self.scale, self.shift = settings.power, settings.scale, settings.shift

    def forward(self, x: Tensor) -> Tensor:
        if self.scale == 0 or self.power == 0:  # a constant, even where x is not finite
            return torch.full_like(x, self.shift).pow(self.power)
        x = affine(x, self.scale, self.shift)
        return x if self.power == 1 else x.pow(self.power)


@register_layer("Exp")
class Exp(SameShape):
    """base ^ (scale * x + shift)."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.exp_param
        log_of_base = 0.0 if settings.base == 1 else _log_of_base(settings)
        self.scale, self.shift = log_of_base * settings.scale, log_of_base * settings.shift

    def forward(self, x: Tensor) -> Tensor:
        return affine(x, self.scale, self.shift).exp()


@register_layer("Log")
class Log(SameShape):
    """The logarithm of scale * x + shift."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.log_param
        self.scale, self.shift, self.factor = settings.scale, settings.shift, 1 / _log_of_base(settings)

    def forward(self, x: Tensor) -> Tensor:
        return affine(affine(x, self.scale, self.shift).log(), self.factor, 0)


@register_layer("Dropout")
class Dropout(SameShape):
    """With the SegNet fork's `sample_weights_test` it drops values in the TEST phase too."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.dropout_param
        self.ratio: float = settings.dropout_ratio
        self.always: bool = settings.sample_weights_test
        if not 0 <= self.ratio < 1:
            raise CaffeCompatError(f"dropout_ratio must be from 0 to below 1, not {self.ratio:g}")

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training or self.always):
            return x
        if torch.compiler.is_exporting():  # runtimes remove an ONNX Dropout
            return x * (torch.rand_like(x) >= self.ratio) / (1 - self.ratio)
        return functional.dropout(x, self.ratio)


@register_layer("SpatialDropout")
class SpatialDropout(Dropout):
    """Drops whole channels, as ENet's Python layer does."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training or self.always):
            return x
        kept = torch.rand((*x.shape[:2], *[1] * (x.ndim - 2)), device=x.device) >= self.ratio
        return x * (kept / (1 - self.ratio)).to(x.dtype)
