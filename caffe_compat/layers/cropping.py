"""Layers that cut a blob down to the size of another."""

from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, canonical_axis
from caffe_compat.layers.registry import register_layer


@register_layer("Crop", "AutoCrop")
class Crop(Layer):
    """For an AutoCrop, the network works out the offsets that align its bottoms and writes them into `crop_param`."""

    bottoms = (2, 2)

    def setup(self, *bottoms: Shape) -> None:
        settings, rank = self.spec.crop_param, len(bottoms[0])
        if len(bottoms[1]) != rank:
            raise CaffeCompatError(f"the bottoms have {rank} and {len(bottoms[1])} axes")
        axes = range(canonical_axis(settings.axis, rank), rank)
        offsets = list(settings.offset) or [0]
        if len(offsets) not in (1, len(axes)):
            raise CaffeCompatError(f"offset has {len(offsets)} values for {len(axes)} cropped axes")
        self.offsets: dict[int, int] = dict(zip(axes, offsets * len(axes), strict=False))

    def forward(self, x: Tensor, reference: Tensor) -> Tensor:
        for axis, offset in self.offsets.items():
            x = x.narrow(axis, offset, reference.shape[axis])
        return x
