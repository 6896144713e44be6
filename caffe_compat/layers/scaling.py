"""Scale and Bias: a learned blob, or a second bottom, broadcast over some axes of the first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, canonical_axis, show_shape
from caffe_compat.layers.registry import register_layer
from caffe_compat.schema.messages import Message


class Broadcasting(Layer):
    bottoms = (1, 2)

    def operand_shape(self, settings: Message, bottoms: Sequence[Shape]) -> Shape:
        """Sets `axis`, where the operand's axes start."""
        rank = len(bottoms[0])
        scalar = not bottoms[1] if len(bottoms) == 2 else settings.num_axes == 0
        self.axis = 0 if scalar else canonical_axis(settings.axis, rank)
        if len(bottoms) == 2:
            return bottoms[1]
        if not -1 <= settings.num_axes <= rank - self.axis:
            raise CaffeCompatError(f"num_axes is {settings.num_axes}, but {rank - self.axis} axes start at {self.axis}")
        return bottoms[0][self.axis :][: None if settings.num_axes == -1 else settings.num_axes]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        for operand in (*bottoms[1:], *(blob.shape for blob in self.blobs)):
            self._require_fit(bottoms[0], operand)
        return [bottoms[0]]

    def _require_fit(self, shape: Sequence[int], operand: Sequence[int]) -> None:
        if tuple(shape[self.axis : self.axis + len(operand)]) != tuple(operand):
            raise CaffeCompatError(f"{show_shape(operand)} does not match {show_shape(shape)} from axis {self.axis} on")

    def spread(self, operand: Tensor, x: Tensor) -> Tensor:
        """`operand` ready to broadcast over `x`, and of its type: float32 weights would widen a bf16 blob."""
        self._require_fit(x.shape, operand.shape)
        return operand.to(x.dtype).reshape((*operand.shape, *[1] * (x.ndim - self.axis - operand.ndim)))


@register_layer("Scale")
class Scale(Broadcasting):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.scale_param
        shape = self.operand_shape(settings, bottoms)
        if len(bottoms) == 1:
            self.add_blob(shape, settings.filler if settings.HasField("filler") else 1.0)
        if settings.bias_term:
            self.add_blob(shape, settings.bias_filler)

    def forward(self, x: Tensor, *given: Tensor) -> Tensor:
        scale, *bias = (self.spread(operand, x) for operand in (*given, *self.blobs))
        return torch.addcmul(bias[0], x, scale) if bias else x * scale


@register_layer("Bias")
class Bias(Broadcasting):
    def setup(self, *bottoms: Shape) -> None:
        shape = self.operand_shape(self.spec.bias_param, bottoms)
        if len(bottoms) == 1:
            self.add_blob(shape, self.spec.bias_param.filler)

    def forward(self, x: Tensor, *given: Tensor) -> Tensor:
        return x + self.spread(given[0] if given else self.blobs[0], x)
