"""A network's weights as a solver sees them: each blob once, however many layers share it."""

from dataclasses import dataclass

import torch
from torch import nn

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.shapes import show_shape

MAX_WEIGHT_VALUES = 2**29  # as many as fit in a caffemodel


@dataclass
class Param:
    """One blob of weights. `layer` is its first user."""

    layer: Layer
    index: int
    lr_mult: float
    decay_mult: float

    @property
    def tensor(self) -> nn.Parameter:
        blob: nn.Parameter = self.layer.blobs[self.index]
        return blob


class ParamTable:
    """Takes in layers one by one. With `force_backward`, frozen weights get a gradient too, as in Caffe."""

    def __init__(self, force_backward: bool) -> None:
        # In Caffe's order, which a solverstate's history follows.
        self.params: list[Param] = []
        self._force_backward = force_backward
        self._values = 0
        # By name, each with the multipliers that any of its users has set so far.
        self._shared: dict[str, tuple[Param, Message]] = {}

    def adopt(self, layer: Layer) -> None:
        specs = layer.spec.param
        if len(specs) > len(layer.blobs):
            raise CaffeCompatError(f"has {len(specs)} param entries but {len(layer.blobs)} weight blobs")
        if layer.spec.blobs:
            _start_from_inline_blobs(layer)
        for index in range(len(layer.fillers)):
            spec = specs[index] if index < len(specs) else pb.ParamSpec()
            if spec.name in self._shared:
                param, agreed = self._shared[spec.name]
                _share(param, agreed, layer, index)
            else:
                param, agreed = self._new(layer, index), pb.ParamSpec()
                if spec.name:
                    self._shared[spec.name] = param, agreed
            agreed.MergeFrom(spec)
            learned = param.index not in param.layer.statistics
            param.lr_mult, param.decay_mult = agreed.lr_mult * learned, agreed.decay_mult * learned
            param.tensor.requires_grad_(learned and (self._force_backward or param.lr_mult != 0))

    def _new(self, layer: Layer, index: int) -> Param:
        self._values += layer.blobs[index].numel()
        if self._values > MAX_WEIGHT_VALUES:
            raise CaffeCompatError(f"with this layer the network is over the limit of {MAX_WEIGHT_VALUES:,} weights")
        self.params.append(Param(layer, index, 1, 1))
        return self.params[-1]


def _share(param: Param, agreed: Message, layer: Layer, index: int) -> None:
    spec, ours, theirs = layer.spec.param[index], layer.blobs[index], param.tensor
    where = f"in {param.layer.spec.name!r}"
    if ours.shape != theirs.shape and (spec.share_mode != spec.PERMISSIVE or ours.numel() != theirs.numel()):
        hint = "; share_mode: PERMISSIVE would allow that" if ours.numel() == theirs.numel() else ""
        shapes = f"{show_shape(ours.shape)} here and {show_shape(theirs.shape)}"
        raise CaffeCompatError(f"the shared param {spec.name!r} is {shapes} {where}{hint}")
    for name in ("lr_mult", "decay_mult"):
        if spec.HasField(name) and agreed.HasField(name) and getattr(spec, name) != getattr(agreed, name):
            values = f"{getattr(spec, name):g} here and {getattr(agreed, name):g}"
            raise CaffeCompatError(f"the shared param {spec.name!r} has {name} {values} {where}")
    layer.share_blob(index, theirs)


def _start_from_inline_blobs(layer: Layer) -> None:
    """Weights may be written out in the prototxt itself."""
    given = [torch.tensor(blob.data or blob.double_data) for blob in layer.spec.blobs]
    counts = [[blob.numel() for blob in blobs] for blobs in (given, layer.blobs)]
    if counts[0] != counts[1]:
        raise CaffeCompatError(f"its `blobs` have {counts[0]} values, but its weights need {counts[1]}")
    layer.fillers[:] = given
