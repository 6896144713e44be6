"""Fully connected layers."""

import math

from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, canonical_axis, require_positive, show_shape
from caffe_compat.layers.indices import checked_indices
from caffe_compat.layers.registry import register_layer


@register_layer("InnerProduct")
class InnerProduct(Layer):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.inner_product_param
        require_positive(settings, "num_output")
        self.axis = canonical_axis(settings.axis, len(bottoms[0]))
        self.inputs, self.outputs = math.prod(bottoms[0][self.axis :]), settings.num_output
        self.transposed: bool = settings.transpose
        self.add_blob((self.outputs, self.inputs)[:: -1 if self.transposed else 1], settings.weight_filler)
        if settings.bias_term:
            self.add_blob((self.outputs,), settings.bias_filler)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (shape,) = bottoms
        if math.prod(shape[self.axis :]) != self.inputs:
            raise CaffeCompatError(
                f"its weights take {self.inputs} values from axis {self.axis} on, but the bottom is {show_shape(shape)}"
            )
        return [(*shape[: self.axis], self.outputs)]

    def forward(self, x: Tensor) -> Tensor:
        self.top_shapes(tuple(x.shape))
        weight, *bias = self.blobs
        return functional.linear(x.flatten(self.axis), weight.T if self.transposed else weight, *bias)


@register_layer("Embed")
class Embed(Layer):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.embed_param
        require_positive(settings, "num_output", "input_dim")
        self.add_blob((settings.input_dim, settings.num_output), settings.weight_filler)
        if settings.bias_term:
            self.add_blob((settings.num_output,), settings.bias_filler)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [(*bottoms[0], self.blobs[0].shape[1])]

    def forward(self, x: Tensor) -> Tensor:
        table, *bias = self.blobs
        rows = functional.embedding(checked_indices(x, len(table), "index"), table)
        return rows + bias[0] if bias else rows
