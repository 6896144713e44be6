"""Scale and Bias: a learned blob, or a second bottom, broadcast over some axes of the first."""

from collections.abc import Sequence

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.messages import Message
from caffe_compat.schema.shapes import Shape, canonical_axis


class Broadcasting(GraphLayer):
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

    def is_affine(self) -> bool:
        """Whether its own blobs are the operands, as scalars or with a value for each channel."""
        return len(self.spec.bottom) == 1 and (self.blobs[0].ndim, self.axis) in ((0, 0), (1, 1))

    def aligned(self, operand: Value, x: Value) -> Value:
        return apply(ops.Align(self.axis), operand, x)


@built_in("Scale")
class Scale(Broadcasting):
    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.scale_param
        shape = self.operand_shape(settings, bottoms)
        if len(bottoms) == 1:
            self.add_blob(shape, settings.filler if settings.HasField("filler") else 1.0)
        if settings.bias_term:
            self.add_blob(shape, settings.bias_filler)

    def scales_channels(self) -> int:
        return len(self.blobs[0]) if self.is_affine() and self.blobs[0].ndim else 0

    def forward(self, x: Value, *given: Value) -> Value:
        scale, bias = (*given, *self.blobs, None)[:2]
        if self.is_affine():
            return apply(ops.Affine(scale, bias), x)
        y = x * self.aligned(scale, x)
        return y if bias is None else y + self.aligned(bias, x)


@built_in("Bias")
class Bias(Broadcasting):
    def setup(self, *bottoms: Shape) -> None:
        shape = self.operand_shape(self.spec.bias_param, bottoms)
        if len(bottoms) == 1:
            self.add_blob(shape, self.spec.bias_param.filler)

    def forward(self, x: Value, *given: Value) -> Value:
        bias = given[0] if given else self.blobs[0]
        return apply(ops.Affine(None, bias), x) if self.is_affine() else x + self.aligned(bias, x)
