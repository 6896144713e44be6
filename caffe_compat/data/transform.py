"""Caffe's `transform_param`: a crop, a mirror, a mean and a scale."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from caffe_compat.converters.weights.caffemodel import read_binaryproto
from caffe_compat.data.samples import Samples
from caffe_compat.errors import CaffeCompatError
from caffe_compat.media import Array
from caffe_compat.media.inputs import mean_and_scale
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.shapes import show_shape

Cut = Callable[[Array], Array]


class TransformedSamples(Samples):
    """Samples whose first top is a (C, H, W) picture under the layer's `transform_param`."""

    def __init__(self, layer: Message, net: Message) -> None:
        super().__init__(layer, net)
        self.transform = settings = layer.transform_param
        if settings.mean_file and settings.mean_value:
            raise CaffeCompatError("give mean_file or mean_value, not both")
        if settings.force_color and settings.force_gray:
            raise CaffeCompatError("give force_color or force_gray, not both")
        self.mean_picture: Array | None = None
        if settings.mean_file:
            mean = read_binaryproto(settings.mean_file)
            self.mean_picture = mean.reshape((1, 1, *mean.shape)[-3:])
        self.crop = (settings.crop_size, settings.crop_size)
        self.crops_at_random = layer.phase == pb.TRAIN
        self.mirror: bool = settings.mirror

    def normalization(self) -> dict[str, tuple[ArrayLike, ArrayLike]]:
        mean, scale = list(self.transform.mean_value), self.transform.scale
        if not mean and scale == 1:
            return {}
        info = pb.InputInfo(name=self.layer.top[0], mean=mean, scale=[scale])
        return {info.name: mean_and_scale(info, len(mean) or 1)}

    def transformed(self, picture: Array, rng: np.random.Generator, index: int) -> tuple[Array, Cut]:
        """The picture, and the same crop and mirror for its label."""
        channels, height, width = picture.shape
        if len(self.transform.mean_value) not in (0, 1, channels):
            means = len(self.transform.mean_value)
            raise CaffeCompatError(
                f"{self.describe(index)} has {channels} channel(s), but there are {means} mean_values"
            )
        if self.mean_picture is not None:
            if self.mean_picture.shape != picture.shape:
                raise CaffeCompatError(
                    f"{self.describe(index)} is {show_shape(picture.shape)}, but the mean_file is "
                    f"{show_shape(self.mean_picture.shape)}; resize the pictures or use mean_value"
                )
            picture = picture - self.mean_picture
        rows, columns = self.crop[0] or height, self.crop[1] or width
        if rows > height or columns > width:
            raise CaffeCompatError(
                f"{self.describe(index)} is {height}x{width}, less than the crop of {rows}x{columns}"
            )
        slack = np.array([height - rows, width - columns])
        top, left = rng.integers(slack + 1) if self.crops_at_random else slack // 2
        direction = -1 if self.mirror and rng.integers(2) else 1

        def cut(array: Array) -> Array:
            return array[..., top : top + rows, left : left + columns][..., ::direction]

        return cut(picture), cut
