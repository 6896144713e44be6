"""Layers that make their tops from nothing."""

import math

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer
from caffe_compat.layers.fillers import check_filler, fill
from caffe_compat.layers.registry import built_in
from caffe_compat.schema.messages import pb
from caffe_compat.schema.shapes import Shape


@built_in("Parameter")
class Parameter(Layer):
    """Its top is its learned blob."""

    bottoms = (0, 0)

    def setup(self, *bottoms: Shape) -> None:
        self.add_blob(self.spec.parameter_param.shape.dim)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [tuple(self.blobs[0].shape)]

    def forward(self) -> Tensor:
        blob: Tensor = self.blobs[0]
        return blob.clone()  # a caller may write to a top


@built_in("DummyData")
class DummyData(Layer):
    """Its tops come from fillers, anew in each call."""

    bottoms = (0, 0)
    tops = (1, None)
    anchor: Tensor

    def setup(self, *bottoms: Shape) -> None:
        settings, count = self.spec.dummy_data_param, len(self.spec.top)
        legacy = {name: getattr(settings, name) for name in ("num", "channels", "height", "width")}
        if settings.shape and any(legacy.values()):
            raise CaffeCompatError("give shape, or num, channels, height and width, not both")
        lists = {"data_filler": settings.data_filler or [pb.FillerParameter()]}
        lists |= {"shape": settings.shape} if settings.shape else legacy
        for name, values in lists.items():
            if len(values) not in (1, count):
                raise CaffeCompatError(f"{name} needs one value, or one for each top")
        self.top_fillers, *columns = (list(values) * (count // len(values)) for values in lists.values())
        self.shapes = [tuple(row[0].dim) if settings.shape else row for row in zip(*columns, strict=True)]
        for filler, shape in zip(self.top_fillers, self.shapes, strict=True):
            check_filler(filler, shape)
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows the network to its device

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.shapes

    def constant_tops(self) -> dict[str, float]:
        fillers = zip(self.spec.top, self.top_fillers, strict=True)
        return {top: filler.value for top, filler in fillers if filler.type == "constant"}

    def can_replay(self) -> bool:
        return False

    def is_repeatable(self) -> bool:
        return False

    def forward(self) -> tuple[Tensor, ...]:
        tops = tuple(self.anchor.new_zeros(shape) for shape in self.shapes)
        for top, filler in zip(tops, self.top_fillers, strict=True):
            if math.prod(top.shape):
                fill(top, filler)
        return tops
