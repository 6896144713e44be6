"""Layers that cut a blob down."""

from collections.abc import Mapping, Sequence

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.graph.symbols import Symbol
from caffe_compat.layers.base import GraphLayer
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.geometry import aligning_offsets, read_crop_offsets
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.shapes import Shape, canonical_axis


@built_in("Crop")
class Crop(GraphLayer):
    """Without a `crop_param`, its meaning depends on the dialect."""

    bottoms = (2, 2)

    def setup(self, *bottoms: Shape) -> None:
        settings, rank = self.spec.crop_param, len(bottoms[0])
        self.op = ops.Crop(read_crop_offsets(settings, rank - canonical_axis(settings.axis, rank)))

    def remark(self) -> str:
        return f"offset {', '.join(map(str, self.spec.crop_param.offset)) or 0}"

    def forward(self, x: Value, reference: Value) -> Value:
        return apply(self.op, x, reference)


@built_in("AutoCrop")
class AutoCrop(Crop):
    """HED's and RCF's: crops the first bottom so that it lines up with the second.

    The offsets follow from the kernels, strides and pads before both, and are written into `crop_param`.
    """

    def connect(self, blobs: Mapping[str, Symbol]) -> None:
        offsets = aligning_offsets(*(blobs[name].grids for name in self.spec.bottom))
        self.spec.crop_param.CopyFrom(pb.CropParameter(offset=offsets))

    def as_bvlc(self, spec: Message, bottoms: Sequence[Shape]) -> list[Message]:
        spec.type, spec.crop_param.axis = "Crop", 2
        return [spec]


@built_in("CropCenter")
class CropCenter(GraphLayer):
    """waifu2x's: takes `crop_size` off both ends of each axis."""

    def setup(self, *bottoms: Shape) -> None:
        margins = tuple(self.spec.crop_center_param.crop_size)
        if len(margins) != len(bottoms[0]):
            raise CaffeCompatError(f"crop_size has {len(margins)} values for {len(bottoms[0])} axes")
        self.cuts: list[ops.Op] = [ops.Slice(axis, margin, -margin) for axis, margin in enumerate(margins) if margin]
        if len(margins) == 4 and margins[:2] == (0, 0):
            self.cuts = [ops.Trim(margins[2:], margins[2:])]

    def forward(self, x: Value) -> Value:
        for cut in self.cuts:
            x = apply(cut, x)
        return x
