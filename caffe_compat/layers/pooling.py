"""Pooling."""

from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape
from caffe_compat.layers.registry import register_layer
from caffe_compat.schema.geometry import read_window
from caffe_compat.schema.messages import enum_name


@register_layer("Pooling")
class Pooling(Layer):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.pooling_param
        if enum_name(settings, "pool") != "MAX":
            raise CaffeCompatError("only pool: MAX is supported")
        self.window = read_window(settings)
        self.ceil = settings.ceil_mode and enum_name(settings, "round_mode") == "CEIL"

    def forward(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, self.window.kernel, self.window.stride, self.window.pad, ceil_mode=self.ceil)
