"""SegNet's unpooling and PSPNet's bilinear resizing."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, require_pictures, require_positive, require_same_shapes, show_shape
from caffe_compat.layers.indices import checked_indices
from caffe_compat.layers.registry import register_layer


@register_layer("Upsample")
class Upsample(Layer):
    """Puts each value back where a Pooling's mask, the second bottom, says that the maximum was.

    A third bottom gives the size. The network adds the Pooling's own bottom as that, since the mask means nothing in a
    map of another width; so the sizes in the prototxt, which suit one input size, only count for a mask from elsewhere.
    With one bottom, as in the YOLO forks, each value is repeated.
    """

    bottoms = (1, 3)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.upsample_param
        self.fixed: Shape = (settings.upsample_h, settings.upsample_w)
        by_axis = settings.HasField("scale_h") or settings.HasField("scale_w")
        self.scale: Shape = (settings.scale_h, settings.scale_w) if by_axis else (settings.scale,) * 2
        self.shortfall: Shape = (int(settings.pad_out_h), int(settings.pad_out_w))
        if any(self.fixed):
            require_positive(settings, "upsample_h", "upsample_w")
        else:
            require_positive(settings, *(("scale_h", "scale_w") if by_axis else ("scale",)))
        if len(bottoms) == 1 and any(self.fixed + self.shortfall):
            raise CaffeCompatError("without a mask as the second bottom, only the scale can be set")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_pictures(*bottoms)
        require_same_shapes(*bottoms[:2])
        axes = zip(bottoms[0][2:], self.scale, self.shortfall, strict=True)
        scaled = tuple(length * scale - shortfall for length, scale, shortfall in axes)
        size = bottoms[2][2:] if len(bottoms) == 3 else self.fixed if all(self.fixed) else scaled
        return [(*bottoms[0][:2], *size)]

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        batch, channels, height, width = self.top_shapes(*(tuple(blob.shape) for blob in (x, *others)))[0]
        if not others:
            return functional.interpolate(x, scale_factor=tuple(map(float, self.scale)))
        places = others[0].long() if len(others) == 2 else checked_indices(others[0], height * width, "mask's index")
        if torch.compiler.is_exporting() or x.is_contiguous():
            y = x.new_zeros(batch, channels, height * width).scatter(2, places.flatten(2), x.flatten(2))
            return y.reshape(batch, channels, height, width)
        # Stay channels-last, or the next convolution would have to convert.
        places, x = (blob.permute(0, 2, 3, 1).flatten(1, 2) for blob in (places, x))
        y = x.new_zeros(batch, height * width, channels).scatter_(1, places, x)
        return y.reshape(batch, height, width, channels).permute(0, 3, 1, 2)


@register_layer("Interp")
class Interp(Layer):
    """Bilinear resizing that keeps the corner pixels in place. A second bottom gives the size."""

    bottoms = (1, 2)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.interp_param
        require_positive(settings, "zoom_factor", "shrink_factor")
        self.zoom, self.shrink = settings.zoom_factor, settings.shrink_factor
        self.begin, self.end = -settings.pad_beg, -settings.pad_end
        self.fixed: Shape = (settings.height, settings.width)
        by_factor = settings.HasField("zoom_factor") or settings.HasField("shrink_factor")
        if by_factor + any(self.fixed) + (len(bottoms) == 2) != 1:
            raise CaffeCompatError("give one of: zoom_factor or shrink_factor, height and width, or a second bottom")
        if any(self.fixed):
            require_positive(settings, "height", "width")
        if min(self.begin, self.end) < 0:
            raise CaffeCompatError("pad_beg and pad_end can only crop, so they must not be above 0")

    def _size(self, cropped: Sequence[int], *reference: Sequence[int]) -> Shape:
        if reference:
            return tuple(reference[0][2:])
        return self.fixed if any(self.fixed) else tuple((n - 1) // self.shrink * self.zoom + 1 for n in cropped)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_pictures(*bottoms)
        cropped = [length - self.begin - self.end for length in bottoms[0][2:]]
        if min(cropped) < 1:
            raise CaffeCompatError(f"pad_beg and pad_end leave nothing of {show_shape(bottoms[0])}")
        return [(*bottoms[0][:2], *self._size(cropped, *bottoms[1:]))]

    def forward(self, x: Tensor, *reference: Tensor) -> Tensor:
        if self.begin or self.end:
            x = x[:, :, self.begin : -self.end or None, self.begin : -self.end or None]
        size = self._size(x.shape[2:], *(blob.shape for blob in reference))
        return functional.interpolate(x, size, mode="bilinear", align_corners=True).to(x.dtype)  # autocast widens
