"""The batch normalisations of BVLC Caffe, NVCaffe and the SegNet and PSPNet forks."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.graph.symbols import Symbol
from caffe_compat.layers.base import GraphLayer, Layer, constant_fillers
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.shaping import reshaped, with_four_axes
from caffe_compat.layers.statistics_meter import StatisticsMeter
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.messages import Message, enum_name
from caffe_compat.schema.shapes import Shape, four_axes, require_channels


def usable_eps(eps: float) -> float:
    """Caffe allows 0, which torch refuses. The smallest float leaves any variance above 0 as it is."""
    if not eps >= 0:
        raise CaffeCompatError(f"eps must not be below 0, but it is {eps:g}")
    return max(eps, torch.finfo(torch.float32).tiny)


def batch_statistics(x: Value) -> tuple[Value, Value]:
    """Each channel's mean and biased variance, with the axes of `x`."""
    average = ops.Reduce("mean", (0, *range(2, x.ndim)))
    mean = apply(average, x)
    return mean, apply(average, apply(ops.Power(2), x - mean))


def by_batch(x: Value, scale: Tensor | None, shift: Tensor | None, eps: float) -> tuple[Value, Value, Value]:
    """`x` normalised by its own statistics, with each channel's mean and unbiased variance."""
    if isinstance(x, Symbol) or math.prod(x.shape) == x.shape[1]:  # torch's variance of one value is NaN
        mean, variance = batch_statistics(x)
        y = (x - mean) / apply(ops.Function("sqrt"), variance + eps)
        y = y if scale is None else apply(ops.Affine(scale, shift), y)
        return y, *(each if isinstance(x, Symbol) else each.detach().flatten() for each in (mean, variance))
    dtype = torch.promote_types(x.dtype, torch.float32) if scale is None else scale.dtype
    mean, variance = torch.zeros(2, x.shape[1], device=x.device, dtype=dtype)
    return torch.batch_norm(x, scale, shift, mean, variance, True, 1.0, eps, True), mean, variance


def by_statistics(
    x: Value, mean: Tensor, variance: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float
) -> Value:
    if isinstance(x, Tensor):  # one kernel, which computes in fp32 even for a bf16 blob
        return torch.nn.functional.batch_norm(x, mean, variance, scale, shift, eps=eps)
    gain = (variance + eps).rsqrt() * (1 if scale is None else scale)
    return apply(ops.Affine(gain, (0 if shift is None else shift) - mean * gain), x)


class Normalization(GraphLayer):
    """Normalises each channel, by the batch's statistics or by stored ones."""

    def uses_batch(self) -> bool:
        raise NotImplementedError

    def is_repeatable(self) -> bool:
        return super().is_repeatable() and not self.uses_batch()


@built_in("BatchNorm")
class BatchNorm(Normalization):
    """Its blobs are decaying sums of the mean, of the variance and of ones. A Scale layer usually follows."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.batch_norm_param
        self.eps = usable_eps(settings.eps)
        self.decay: float = settings.moving_average_fraction
        self.frozen: bool | None = settings.use_global_stats if settings.HasField("use_global_stats") else None
        channels = bottoms[0][1:2] or (1,)
        for shape in (channels, channels, (1,)):
            self.add_blob(shape, learned=False)

    def random_fillers(self) -> list[Message | Tensor]:
        return constant_fillers(0, 1, 1)

    def uses_batch(self) -> bool:
        return self.training if self.frozen is None else not self.frozen

    def forward(self, x: Value, scale: Tensor | None = None, shift: Tensor | None = None) -> Value:
        if x.ndim == 1:
            return reshaped(self.forward(reshaped(x, -1, 1)), -1)
        means, variances, count = self.blobs
        require_channels(x.shape, len(means))
        if not self.uses_batch():
            return by_statistics(x, *self._statistics(), scale, shift, self.eps)
        y, mean, variance = by_batch(x, scale, shift, self.eps)
        if isinstance(x, Tensor):
            sums = [means, variances, count]
            torch._foreach_mul_(sums, self.decay)
            torch._foreach_add_(sums[:2], [mean, variance])
            count.add_(1)
        return y

    def statistics_meter(self) -> StatisticsMeter | None:
        meter = StatisticsMeter(lambda mean, variance: [mean, variance, torch.ones(1)], unbiased=True)
        return meter if self.uses_batch() else None

    def ignores_stored(self, blobs: list[Any]) -> bool:
        """BVLC Caffe writes the counter as 0 only beside sums of 0. NVCaffe never reads the counter."""
        return any(blob.any() for blob in blobs[:2]) and not blobs[-1].any()

    def absorbs(self, following: Sequence[Layer]) -> int:
        """Taking a Scale's blobs saves several passes over the blob."""
        return int(following[0].scales_channels() == len(self.blobs[0]))

    def forward_with(self, following: Sequence[Layer], x: Tensor) -> Tensor:
        return cast(Tensor, self.forward(x, *following[0].blobs))

    def gain_and_shift(self) -> tuple[Tensor, Tensor] | None:
        if self.uses_batch():
            return None
        mean, variance = self._statistics()
        gain = (variance + self.eps).rsqrt()
        return gain, -mean * gain

    def _statistics(self) -> tuple[Tensor, Tensor]:
        means, variances, count = self.blobs
        share = torch.where(count == 0, count, count.reciprocal())
        return means * share, variances * share


@built_in("NVCaffeBatchNorm")
class NVCaffeBatchNorm(Normalization):
    """Its blobs are running averages of the mean and the variance, one that is never read, a scale and a shift."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.batch_norm_param
        self.eps: float = max(settings.eps, 1e-5)  # as in the fork
        self.decay: float = settings.moving_average_fraction
        if len(bottoms[0]) < 2:
            raise CaffeCompatError("needs a bottom of at least two axes")
        channels = bottoms[0][1:2]
        for shape, value in ((channels, 0), (channels, 0), ((1,), 1)):
            self.add_blob(shape, value, learned=False)
        self.add_blob(channels, settings.scale_filler if settings.HasField("scale_filler") else 1)
        self.add_blob(channels, settings.bias_filler)

    def random_fillers(self) -> list[Message | Tensor]:
        return constant_fillers(0, 1, 1, 1, 0)

    def fit_stored(self, blobs: list[Any]) -> list[Any]:
        """Up to version 0.15 the scale and the shift came first."""
        return [*blobs[2:], *blobs[:2]] if len(blobs) == 5 and blobs[4].size == 1 < blobs[2].size else blobs

    def uses_batch(self) -> bool:
        return self.training  # the fork ignores use_global_stats

    def statistics_meter(self) -> StatisticsMeter | None:
        meter = StatisticsMeter(lambda mean, variance: [mean, variance, *self.blobs[2:]])
        return meter if self.training else None

    def forward(self, x: Value) -> Value:
        means, variances, _, scale, shift = self.blobs
        require_channels(x.shape, len(means))
        if not self.training:
            return by_statistics(x, means, variances, scale, shift, self.eps)
        y, mean, variance = by_batch(x, scale, shift, self.eps)
        if isinstance(x, Tensor):
            share = torch.where(variances.any(), 1 - self.decay, 1.0)  # the first batch starts the averages
            means.lerp_(mean, share)
            variances.lerp_(variance * (1 - x.shape[1] / x.numel()), share)  # the fork's is biased
        return y


@built_in("BN")
class SegNetBN(Normalization):
    """LEARN uses the batch's statistics in any phase. INFERENCE expects them folded into the scale and shift."""

    overwrites_gradients = True
    tops = (1, 3)
    eps = 1e-9

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.bn_param
        self.learning = enum_name(settings, "bn_mode") == "LEARN"
        for filler in (settings.scale_filler, settings.shift_filler):
            self.add_blob((1, four_axes(bottoms[0])[1], 1, 1), filler)
        if not self.learning and len(self.spec.top) > 1:
            raise CaffeCompatError("only bn_mode LEARN has the mean and variance as further tops")

    def random_fillers(self) -> list[Message | Tensor]:
        return constant_fillers(1, 0)

    def uses_batch(self) -> bool:
        return self.learning

    def statistics_meter(self) -> StatisticsMeter | None:
        return StatisticsMeter(self._folded, folds=True) if self.learning else None

    def _folded(self, mean: Tensor, variance: Tensor) -> list[Tensor]:
        scale = self.blobs[0].flatten() / (variance + self.eps).sqrt()
        return [scale, self.blobs[1].flatten() - mean * scale]

    def forward(self, x: Value) -> tuple[Value, ...]:
        x, (scale, shift) = with_four_axes(x), (blob.flatten() for blob in self.blobs)
        require_channels(x.shape, len(scale))
        y = by_batch(x, scale, shift, self.eps)[0] if self.learning else apply(ops.Affine(scale, shift), x)
        if len(self.spec.top) == 1:
            return (y,)
        return (y, *batch_statistics(x.detach() if isinstance(x, Tensor) else x))[: len(self.spec.top)]


@built_in("PSPNetBN")
class PSPNetBN(Normalization):
    """Its blobs are slope, bias, and running averages of the mean and the variance."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.bn_param
        self.eps, self.momentum, self.frozen = usable_eps(settings.eps), settings.momentum, settings.frozen
        if len(bottoms[0]) < 2:
            raise CaffeCompatError("needs a bottom of at least two axes")
        shape = (1, bottoms[0][1], 1, 1)
        self.add_blob(shape, settings.slope_filler)
        self.add_blob(shape, settings.bias_filler)
        self.add_blob(shape, learned=False)
        self.add_blob(shape, float(self.frozen), learned=False)

    def random_fillers(self) -> list[Message | Tensor]:
        return constant_fillers(1, 0, 0, 1)

    def uses_batch(self) -> bool:
        return self.training and not self.frozen

    def forward(self, x: Value) -> Value:
        slope, bias, means, variances = (blob.view(-1) for blob in self.blobs)
        require_channels(x.shape, len(slope))
        if self.frozen:
            return by_statistics(x, means, variances, slope.detach(), bias.detach(), self.eps)
        if not self.training:
            return by_statistics(x, means, variances, slope, bias, self.eps)
        y, mean, variance = by_batch(x, slope, bias, self.eps)
        if isinstance(x, Tensor):
            means.lerp_(mean, 1 - self.momentum)
            variances.lerp_(variance * (1 - x.shape[1] / x.numel()), 1 - self.momentum)  # the fork's is biased
        return y
