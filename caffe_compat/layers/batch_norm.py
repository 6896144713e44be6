"""The three batch normalisations: BVLC's, the SegNet fork's and the PSPNet fork's."""

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, constant_fillers, four_axes, plus_tiny, require_channels
from caffe_compat.layers.registry import register_layer
from caffe_compat.layers.scaling import Scale
from caffe_compat.schema.messages import Message, enum_name


def by_batch(x: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` normalised by its own statistics, with each channel's mean and unbiased variance, from one fused call."""
    if torch.compiler.is_exporting() or x.numel() == x.shape[1]:
        # Not every runtime has ONNX's training mode, and torch's variance of one value is NaN.
        axes, per_channel = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
        mean = x.mean(axes, keepdim=True)
        variance = (x - mean).square().mean(axes, keepdim=True)
        y = (x - mean) / plus_tiny(variance, eps).sqrt()
        y = y if scale is None else y * scale.reshape(per_channel)
        y = y if shift is None else y + shift.reshape(per_channel)
        return y, mean.detach().flatten(), variance.detach().flatten()
    dtype = torch.promote_types(x.dtype, torch.float32) if scale is None else scale.dtype
    mean, variance = torch.zeros(2, x.shape[1], device=x.device, dtype=dtype)
    return torch.batch_norm(x, scale, shift, mean, variance, True, 1.0, eps, True), mean, variance


def by_statistics(
    x: Tensor, mean: Tensor, variance: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float
) -> Tensor:
    return torch.nn.functional.batch_norm(x, mean, variance, scale, shift, eps=eps)


@register_layer("BatchNorm")
class BatchNorm(Layer):
    """Its blobs are decaying sums of the mean, of the variance and of ones. A Scale layer usually follows."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.batch_norm_param
        self.eps: float = settings.eps
        self.decay: float = settings.moving_average_fraction
        self.frozen: bool | None = settings.use_global_stats if settings.HasField("use_global_stats") else None
        if not self.eps > 0:
            raise CaffeCompatError(f"eps must be above 0, not {self.eps:g}")
        channels = bottoms[0][1:2] or (1,)
        for shape in (channels, channels, (1,)):
            self.add_blob(shape, learned=False)

    def random_fillers(self) -> list[Message | Tensor]:
        return constant_fillers(0, 1, 1)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_channels((*bottoms[0], 1), len(self.blobs[0]))
        return [bottoms[0]]

    def forward(self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        if x.ndim == 1:
            return self.forward(x[:, None])[:, 0]
        means, variances, count = self.blobs
        if not self.training if self.frozen is None else self.frozen:
            share = torch.where(count == 0, count, count.reciprocal())
            return by_statistics(x, means * share, variances * share, scale, shift, self.eps)
        y, mean, variance = by_batch(x, scale, shift, self.eps)
        if not torch.compiler.is_exporting():
            sums = [means, variances, count]
            torch._foreach_mul_(sums, self.decay)
            torch._foreach_add_(sums[:2], [mean, variance])
            count.add_(1)
        return y

    def absorbs(self, layer: Layer) -> bool:
        """Whether `layer` is a Scale whose blobs `forward` can take, which saves several passes over the blob."""
        one_a_channel = isinstance(layer, Scale) and layer.axis == 1 and len(layer.spec.bottom) == 1
        return one_a_channel and layer.blobs[0].shape == self.blobs[0].shape


@register_layer("BN")
class SegNetBN(Layer):
    """LEARN uses the batch's statistics in any phase. INFERENCE expects them folded into the scale and shift."""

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

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shape, per_channel = four_axes(bottoms[0]), tuple(self.blobs[0].shape)
        require_channels(shape, per_channel[1])
        return [shape, per_channel, per_channel][: len(self.spec.top)]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x if x.ndim == 4 else x.reshape(four_axes(x.shape))
        scale, shift = self.blobs
        if not self.learning:
            require_channels(x.shape, scale.shape[1])
            return (torch.addcmul(shift.to(x.dtype), x, scale.to(x.dtype)),)
        y = by_batch(x, scale.flatten(), shift.flatten(), self.eps)[0]
        if len(self.spec.top) == 1:
            return (y,)
        mean = x.detach().mean((0, 2, 3), keepdim=True)
        return (y, mean, (x.detach() - mean).square().mean((0, 2, 3), keepdim=True))[: len(self.spec.top)]


@register_layer("PSPNetBN")
class PSPNetBN(Layer):
    """Its blobs are slope, bias, and running averages of the mean and the variance."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.bn_param
        self.eps, self.momentum, self.frozen = settings.eps, settings.momentum, settings.frozen
        if len(bottoms[0]) < 2 or not self.eps > 0:
            raise CaffeCompatError("needs a bottom of at least two axes, and an eps above 0")
        shape = (1, bottoms[0][1], 1, 1)
        self.add_blob(shape, settings.slope_filler)
        self.add_blob(shape, settings.bias_filler)
        self.add_blob(shape, learned=False)
        self.add_blob(shape, float(self.frozen), learned=False)

    def random_fillers(self) -> list[Message | Tensor]:
        return constant_fillers(1, 0, 0, 1)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_channels(bottoms[0], self.blobs[0].shape[1])
        return [bottoms[0]]

    def forward(self, x: Tensor) -> Tensor:
        slope, bias, means, variances = (blob.view(-1) for blob in self.blobs)
        if self.frozen:
            return by_statistics(x, means, variances, slope.detach(), bias.detach(), self.eps)
        if not self.training:
            return by_statistics(x, means, variances, slope, bias, self.eps)
        y, mean, variance = by_batch(x, slope, bias, self.eps)
        if not torch.compiler.is_exporting():
            means.lerp_(mean, 1 - self.momentum)
            variances.lerp_(variance * (1 - x.shape[1] / x.numel()), 1 - self.momentum)  # the fork's is biased
        return y
