"""Layers that map each value on its own."""

import math
from statistics import NormalDist

import torch
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer, Layer
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.messages import Message
from caffe_compat.schema.shapes import Shape


def affine(x: Value, scale: float, shift: float) -> Value:
    """scale * x + shift, without the steps that change nothing."""
    x = x if scale == 1 else x * scale
    return x + shift if shift else x


def elu(x: Value, alpha: float) -> Value:
    below = apply(ops.Function("exp"), apply(ops.Clip(None, 0), x)) - 1
    return apply(ops.Relu(), x) + affine(below, alpha, 0)


def softplus(x: Value) -> Value:
    """log(1 + exp(x)), in a form that cannot overflow."""
    size = apply(ops.Function("abs"), x)
    return (x + size) * 0.5 + apply(ops.Function("log"), apply(ops.Function("exp"), size * -1) + 1)


def _log_of_base(settings: Message) -> float:
    if settings.base == -1:
        return 1.0
    if not settings.base > 0 or settings.base == 1:
        raise CaffeCompatError(f"base must be above 0 and not 1, or -1 for e, but it is {settings.base:g}")
    return math.log(settings.base)


@built_in("ReLU")
class ReLU(GraphLayer):
    preserves = "zeros"

    def setup(self, *bottoms: Shape) -> None:
        self.slope: float = self.spec.relu_param.negative_slope

    def forward(self, x: Value) -> Value:
        return apply(ops.Relu(self.slope), x)

    def can_rerun(self, in_place: bool) -> bool:
        return True


@built_in("PReLU")
class PReLU(GraphLayer):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.prelu_param
        if len(bottoms[0]) < 2:
            raise CaffeCompatError("needs a bottom of at least two axes")
        shape = () if settings.channel_shared else bottoms[0][1:2]
        self.add_blob(shape, settings.filler if settings.HasField("filler") else 0.25)

    def forward(self, x: Value) -> Value:
        return apply(ops.PRelu(self.blobs[0]), x)


@built_in("ELU")
class ELU(GraphLayer):
    def setup(self, *bottoms: Shape) -> None:
        self.alpha: float = self.spec.elu_param.alpha

    def forward(self, x: Value) -> Value:
        return elu(x, self.alpha)


@built_in("Sigmoid")
class Sigmoid(GraphLayer):
    def forward(self, x: Value) -> Value:
        return apply(ops.Sigmoid(), x)


@built_in("Swish")
class Swish(GraphLayer):
    def setup(self, *bottoms: Shape) -> None:
        self.beta: float = self.spec.swish_param.beta

    def forward(self, x: Value) -> Value:
        return x * apply(ops.Sigmoid(), affine(x, self.beta, 0))


@built_in("TanH")
class TanH(GraphLayer):
    preserves = "zeros"

    def forward(self, x: Value) -> Value:
        return apply(ops.Function("tanh"), x)


@built_in("AbsVal")
class AbsVal(GraphLayer):
    def forward(self, x: Value) -> Value:
        return apply(ops.Function("abs"), x)


@built_in("BNLL")
class BNLL(GraphLayer):
    def forward(self, x: Value) -> Value:
        return softplus(x)


@built_in("Clip")
class Clip(GraphLayer):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.clip_param
        if not settings.IsInitialized():
            raise CaffeCompatError("clip_param needs both min and max")
        self.low: float = settings.min
        self.high: float = settings.max

    def forward(self, x: Value) -> Value:
        return apply(ops.Clip(self.low, self.high), x)


@built_in("Threshold")
class Threshold(GraphLayer):
    def setup(self, *bottoms: Shape) -> None:
        self.threshold: float = self.spec.threshold_param.threshold

    def forward(self, x: Value) -> Value:
        return apply(ops.Step(self.threshold), x)


@built_in("Power")
class Power(GraphLayer):
    """(scale * x + shift) ^ power."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.power_param
        self.power, self.scale, self.shift = settings.power, settings.scale, settings.shift

    def forward(self, x: Value) -> Value:
        if self.scale == 0 or self.power == 0:  # a constant, even where x is not finite
            x = apply(ops.Step(math.inf), x)
        x = affine(x, self.scale, self.shift)
        return x if self.power == 1 else apply(ops.Power(self.power), x)


@built_in("Exp")
class Exp(GraphLayer):
    """base ^ (scale * x + shift)."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.exp_param
        log_of_base = 0.0 if settings.base == 1 else _log_of_base(settings)
        self.scale, self.shift = log_of_base * settings.scale, log_of_base * settings.shift

    def forward(self, x: Value) -> Value:
        return apply(ops.Function("exp"), affine(x, self.scale, self.shift))


@built_in("Log")
class Log(GraphLayer):
    """The logarithm of scale * x + shift."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.log_param
        self.scale, self.shift, self.factor = settings.scale, settings.shift, 1 / _log_of_base(settings)

    def forward(self, x: Value) -> Value:
        return affine(apply(ops.Function("log"), affine(x, self.scale, self.shift)), self.factor, 0)


@built_in("Dropout")
class Dropout(Layer):
    """With the SegNet fork's `sample_weights_test` it drops values in the TEST phase too."""

    preserves = "zeros"

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.dropout_param
        self.ratio: float = settings.dropout_ratio
        self.always: bool = settings.sample_weights_test
        if not 0 <= self.ratio < 1:
            raise CaffeCompatError(f"dropout_ratio must be from 0 to below 1, not {self.ratio:g}")

    def lowers(self) -> bool:
        return not (self.training or self.always)

    def is_repeatable(self) -> bool:
        return self.lowers()

    def can_rerun(self, in_place: bool) -> bool:
        return False

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return list(bottoms)

    def forward(self, x: Value) -> Value:
        if self.lowers():
            return x
        if torch.compiler.is_exporting():  # runtimes remove an ONNX Dropout, and OpenCV lacks uniform noise
            return x * (torch.randn_like(x) >= NormalDist().inv_cdf(self.ratio)) / (1 - self.ratio) if self.ratio else x
        return functional.dropout(x, self.ratio)


@built_in("SpatialDropout")
class SpatialDropout(Dropout):
    """Drops whole channels, as ENet's Python layer does."""

    def forward(self, x: Value) -> Value:
        if self.lowers():
            return x
        kept = torch.rand((*x.shape[:2], *[1] * (x.ndim - 2)), device=x.device) >= self.ratio
        return x * (kept / (1 - self.ratio)).to(x.dtype)
