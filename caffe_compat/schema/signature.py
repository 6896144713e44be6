"""What a network takes and gives, in a form that travels with an exported graph and needs no torch to read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import json_format
from numpy.typing import NDArray

from caffe_compat.schema.geometry import Grids
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.shapes import Shape

Blobs = Mapping[str, NDArray[Any]]
# For rows and then columns, (stride, offset): pixel i of a blob is centred on pixel `stride * i + offset` of the input.
Placement = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class Signature:
    # The declared shapes of the inputs that the outputs depend on, and the outputs' shapes for those.
    inputs: dict[str, Shape]
    outputs: dict[str, Shape]
    # For each input, the axes that may differ from the declared shape.
    free_axes: dict[str, tuple[int, ...]]
    dialect: str
    # A NetParameter with `model_info` and the layers that take part. Other tools' ONNX files have neither.
    net: Message
    # Of the outputs for which the layers tell it.
    placements: dict[str, Placement] = field(default_factory=dict)

    @property
    def model_info(self) -> Message:
        return self.net.model_info

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"net": json_format.MessageToDict(self.net, preserving_proto_field_name=True)})

    @classmethod
    def from_json(cls, text: str) -> Signature:
        fields = json.loads(text)
        inputs, outputs, free_axes = (
            {name: tuple(map(int, values)) for name, values in fields[key].items()}
            for key in ("inputs", "outputs", "free_axes")
        )
        net = json_format.ParseDict(fields["net"], pb.NetParameter(), ignore_unknown_fields=True)
        placements = {
            name: tuple((float(stride), float(offset)) for stride, offset in axes)
            for name, axes in fields.get("placements", {}).items()
        }
        return cls(inputs, outputs, free_axes, fields["dialect"], net, placements)


def placements_of(known: Mapping[str, Grids]) -> dict[str, Placement]:
    return {
        name: tuple((float(grid.step), float(grid.origin)) for grid in grids) for name, grids in known.items() if grids
    }
