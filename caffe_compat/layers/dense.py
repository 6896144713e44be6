"""Fully connected layers."""

import math

from torch import Tensor
from torch.nn import functional

from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer, Layer, require_positive
from caffe_compat.layers.index_guard import guarded_indices
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.shapes import Shape, canonical_axis


@built_in("InnerProduct")
class InnerProduct(GraphLayer):
    has_filters = True

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.inner_product_param
        require_positive(settings, "num_output")
        self.axis = canonical_axis(settings.axis, len(bottoms[0]))
        self.inputs, self.outputs = math.prod(bottoms[0][self.axis :]), settings.num_output
        self.transposed: bool = settings.transpose
        self.add_blob((self.outputs, self.inputs)[:: -1 if self.transposed else 1], settings.weight_filler)
        if settings.bias_term:
            self.add_blob((self.outputs,), settings.bias_filler)

    def weights_needed(self, *bottoms: Shape) -> int:
        return int(math.prod(bottoms[0][self.axis :]) * self.outputs)

    def forward(self, x: Value) -> Value:
        weight, bias = self.blobs[0], (*self.blobs, None)[1]
        return apply(ops.Dense(weight.T if self.transposed else weight, bias, self.axis), x)


@built_in("Embed")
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
        rows = functional.embedding(guarded_indices(x, len(table), "index"), table)
        return rows + bias[0] if bias else rows
