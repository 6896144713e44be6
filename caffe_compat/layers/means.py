"""The FlowNet fork's layers that take the mean off a picture."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.activations import affine
from caffe_compat.layers.base import Layer, constant_fillers, refuse_fields
from caffe_compat.layers.fillers import read_blob
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.resampling import number
from caffe_compat.schema.messages import enum_name, pb
from caffe_compat.schema.shapes import Shape, require_channels, require_pictures, show_shape


@built_in("Mean")
class Mean(Layer):
    """output_scale * (input_scale * x +- mean_scale * mean), where the mean repeats over the channels."""

    bottoms = tops = (1, None)
    offset: Tensor

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.mean_param
        if not settings.HasField("operation") or bool(settings.file) == bool(settings.value):
            raise CaffeCompatError("mean_param needs an operation, and either a file or values")
        mean = read_blob(settings.file) if settings.file else torch.tensor(settings.value)[:, None, None]
        if mean.ndim < 3:
            raise CaffeCompatError(f"{settings.file}: a mean has channels, height and width")
        sign = -1 if enum_name(settings, "operation") == "SUBTRACT" else 1
        self.scale: float = settings.output_scale * settings.input_scale
        offset = mean.reshape(-1, *mean.shape[-2:]) * sign * settings.mean_scale * settings.output_scale
        self.register_buffer("offset", offset, persistent=False)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_pictures(*bottoms)
        for shape in bottoms:
            if shape[1] % len(self.offset) or self.offset.shape[1:] not in ((1, 1), shape[2:]):
                raise CaffeCompatError(f"a mean of {show_shape(self.offset.shape)} does not fit {show_shape(shape)}")
        return list(bottoms)

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            affine(x, self.scale, 0) + self.offset.repeat(x.shape[1] // len(self.offset), 1, 1) for x in bottoms
        )


@built_in("DataAugmentation")
class DataAugmentation(Layer):
    """As deploy files use it: a centre crop, and the mean. Random changes are the job of `augment_param`.

    With `recompute_mean`, the blobs are the number of batches seen and their mean for each pixel and for each channel.
    Until that number is reached the current batch counts too, and in training it is added to the blobs.
    """

    fixed_mean: Tensor | None

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.augmentation_param
        require_pictures(*bottoms)
        refuse_fields(settings, "write_augmented", "write_mean")
        random = [
            field.name for field, value in settings.ListFields() if isinstance(value, pb.RandomGeneratorParameter)
        ]
        if random and (self.training or settings.augment_during_test):
            raise CaffeCompatError(f"{random[0]} is not supported; to augment, use a SceneData layer's augment_param")
        self.crop = (settings.crop_height, settings.crop_width) if settings.crop_height and settings.crop_width else ()
        self.batches, self.per_pixel = settings.recompute_mean, settings.mean_per_pixel
        channels, size = bottoms[0][1], self.crop or bottoms[0][2:]
        if settings.mean and (self.batches or self.per_pixel or len(settings.mean) != channels):
            raise CaffeCompatError("mean needs one value a channel, mean_per_pixel: false and no recompute_mean")
        fixed = torch.tensor(settings.mean)[:, None, None] if settings.mean else None
        self.register_buffer("fixed_mean", fixed, persistent=False)
        self.channels = channels
        self.add_blob((1, 1, 1, 1), learned=False)
        if self.batches:
            self.add_blob((1, channels, *(size if self.per_pixel else (1, 1))), learned=False)
            self.add_blob((1, channels, 1, 1), learned=False)

    def random_fillers(self) -> list[Any]:
        return constant_fillers(self.batches, 0.4, 0.4)

    def fit_stored(self, blobs: list[Any]) -> list[Any]:
        """A file's mean picture has the size of the training crops."""
        if not self.batches or len(blobs) != 3 or blobs[1].ndim != 4 or blobs[1].shape[:2] != (1, self.channels):
            return blobs
        if not self.per_pixel:
            return [blobs[0], blobs[1].mean((2, 3), keepdims=True), blobs[2]]
        self.blobs[1].data = self.blobs[1].new_zeros(blobs[1].shape)
        return blobs

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (shape,) = bottoms
        require_channels(shape, self.channels)
        if any(wanted > length for wanted, length in zip(self.crop, shape[2:], strict=False)):
            raise CaffeCompatError(f"cannot crop {show_shape(self.crop)} out of {show_shape(shape)}")
        return [(*shape[:2], *(self.crop or shape[2:]))]

    def forward(self, x: Tensor) -> Tensor:
        for axis, length in enumerate(self.crop, 2):  # an odd margin puts the centre between two pixels
            margin = x.shape[axis] - length
            x = (x.narrow(axis, margin // 2, length) + x.narrow(axis, (margin + 1) // 2, length)) / 2
        if not self.batches:
            return x if self.fixed_mean is None else x - self.fixed_mean
        count, by_pixel, by_channel = self.blobs
        share = torch.where(count < self.batches, 1 / (count + 1), 0)
        stored = self._at_size(by_pixel, x) if self.per_pixel else by_channel
        mean = stored + share * (x.detach().mean(0 if self.per_pixel else (0, 2, 3), keepdim=True) - stored)
        if self.training and not torch.compiler.is_exporting():
            count.add_(1)
            by_channel.copy_(mean.mean((2, 3), keepdim=True))
            by_pixel.copy_(mean if mean.shape == by_pixel.shape else by_channel)
        return x - mean.to(x.dtype)

    @staticmethod
    def _at_size(mean: Tensor, x: Tensor) -> Tensor:
        """A mean picture of another size gives way to its average."""
        fits = (number(x.shape[2], x) == mean.shape[2]) & (number(x.shape[3], x) == mean.shape[3])
        return torch.where(fits, functional.interpolate(mean, x.shape[2:]), mean.mean((2, 3), keepdim=True))
