"""Convolution and Deconvolution, over one to three spatial axes."""

from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, canonical_axis
from caffe_compat.layers.registry import register_layer
from caffe_compat.schema.geometry import read_window


@register_layer("Convolution")
class Convolution(Layer):
    """Each bottom goes through the same filters to its own top."""

    bottoms = tops = (1, None)
    by_rank = (functional.conv1d, functional.conv2d, functional.conv3d)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.convolution_param
        self.axis = canonical_axis(settings.axis, len(bottoms[0]))
        axes = len(bottoms[0]) - self.axis - 1
        if not 1 <= axes <= 3:
            raise CaffeCompatError(f"axis {settings.axis} leaves {axes} spatial axes; 1 to 3 are supported")
        self.window = read_window(settings, axes)
        self.groups: int = settings.group
        channels, outputs = bottoms[0][self.axis], settings.num_output
        if not outputs or not self.groups or channels % self.groups or outputs % self.groups:
            raise CaffeCompatError(
                f"num_output ({outputs}) and the input channels ({channels}) must be multiples of group ({self.groups})"
            )
        self.add_blob((*self.filter_counts(channels, outputs), *self.window.kernel), settings.weight_filler)
        if settings.bias_term:
            self.add_blob((outputs,), settings.bias_filler)

    def filter_counts(self, channels: int, outputs: int) -> Shape:
        return outputs, channels // self.groups

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(self._filtered, bottoms))

    def _filtered(self, x: Tensor) -> Tensor:
        window = self.window
        batch = x if self.axis == 1 else x.reshape(-1, *x.shape[self.axis :])
        y = self.by_rank[len(window.kernel) - 1](
            batch, *self.blobs, stride=window.stride, padding=window.pad, dilation=window.dilation, groups=self.groups
        )
        return y if self.axis == 1 else y.reshape(*x.shape[: self.axis], *y.shape[1:])


@register_layer("Deconvolution")
class Deconvolution(Convolution):
    by_rank = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)

    def filter_counts(self, channels: int, outputs: int) -> Shape:
        return channels, outputs // self.groups
