"""Layers that map each value on its own."""

from torch import Tensor
from torch.nn import functional

from caffe_compat.layers.base import Layer, Shape
from caffe_compat.layers.registry import register_layer


@register_layer("ReLU")
class ReLU(Layer):
    def setup(self, *bottoms: Shape) -> None:
        self.slope: float = self.spec.relu_param.negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(x, self.slope) if self.slope else x.relu()


@register_layer("Sigmoid")
class Sigmoid(Layer):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid()
