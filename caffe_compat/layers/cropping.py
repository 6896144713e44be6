"""Layers that cut a blob down."""

from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, canonical_axis, show_shape
from caffe_compat.layers.registry import register_layer


@register_layer("Crop", "AutoCrop")
class Crop(Layer):
    """For an AutoCrop, the network works out the offsets that align its bottoms and writes them into `crop_param`."""

    bottoms = (2, 2)

    def setup(self, *bottoms: Shape) -> None:
        settings, rank = self.spec.crop_param, len(bottoms[0])
        axes = range(canonical_axis(settings.axis, rank), rank)
        offsets = list(settings.offset) or [0]
        if len(offsets) not in (1, len(axes)):
            raise CaffeCompatError(f"offset has {len(offsets)} values for {len(axes)} cropped axes")
        self.offsets: dict[int, int] = dict(zip(axes, offsets * len(axes), strict=False))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shape, reference = bottoms
        if len(reference) != len(shape):
            raise CaffeCompatError(f"the bottoms have {len(shape)} and {len(reference)} axes")
        if any(offset + reference[axis] > shape[axis] for axis, offset in self.offsets.items()):
            where = f"{show_shape(shape)} at offset {tuple(self.offsets.values())}"
            raise CaffeCompatError(f"cannot cut the size of {show_shape(reference)} out of {where}")
        return [tuple(reference[axis] if axis in self.offsets else size for axis, size in enumerate(shape))]

    def forward(self, x: Tensor, reference: Tensor) -> Tensor:
        for axis, offset in self.offsets.items():
            x = x.narrow(axis, offset, reference.shape[axis])
        return x


@register_layer("CropCenter")
class CropCenter(Layer):
    """waifu2x's: takes `crop_size` off both ends of each axis."""

    def setup(self, *bottoms: Shape) -> None:
        self.margins: list[int] = list(self.spec.crop_center_param.crop_size)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (shape,) = bottoms
        if len(self.margins) != len(shape):
            raise CaffeCompatError(f"crop_size has {len(self.margins)} values for {len(shape)} axes")
        top = tuple(size - 2 * margin for size, margin in zip(shape, self.margins, strict=True))
        if any(size < 1 for size in top):
            raise CaffeCompatError(f"crop_size leaves nothing of {show_shape(shape)}")
        return [top]

    def forward(self, x: Tensor) -> Tensor:
        return x[tuple(slice(margin, -margin or None) for margin in self.margins)]
