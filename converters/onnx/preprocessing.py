"""Building a model's preprocessing into its graph, so that the file takes RGB pictures and gives probabilities."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.graph import Graph, Node
from caffe_compat.graph.ops import Conv, Sigmoid
from caffe_compat.media.inputs import check_input, is_picture, mean_and_scale
from caffe_compat.schema.messages import Message, copied, enum_name, pb
from caffe_compat.schema.shapes import Shape
from caffe_compat.schema.signature import Blobs

_FROM_RGB = {"RGB": np.eye(3), "BGR": np.eye(3)[::-1], "GREY": np.array([[0.299, 0.587, 0.114]])}


@dataclass(frozen=True)
class GraphPreprocessing:
    """The steps that go into the graph."""

    # For each picture input, the Conv from RGB to what the network takes.
    colours: dict[str, Conv]
    # The output that gets a sigmoid, if any.
    logits: str | None = None

    @classmethod
    def plan(cls, info: Message, graph: Graph) -> GraphPreprocessing:
        pictures = [each for each in info.input if each.name in graph.inputs and is_picture(each)]
        if not pictures:
            raise CaffeCompatError("no input is a picture, so there is no preprocessing to build in")
        colours = {each.name: _colour_step(each, graph.inputs[each.name]) for each in pictures}
        return cls(colours, info.output if info.logits and info.output in graph.outputs else None)

    def added_to(self, graph: Graph) -> Graph:
        inputs = {
            name: (shape[0], 3, *shape[2:]) if name in self.colours else shape for name, shape in graph.inputs.items()
        }
        prepared = {name: f"{name}~prepared" for name in self.colours}
        nodes = [Node(conv, (name,), (prepared[name],), "preprocessing") for name, conv in self.colours.items()]
        nodes += [replace(node, inputs=tuple(prepared.get(name, name) for name in node.inputs)) for node in graph.nodes]
        outputs = {blob: prepared.get(value, value) for blob, value in graph.outputs.items()}
        if self.logits:
            nodes.append(Node(Sigmoid(), (outputs[self.logits],), (f"{self.logits}~probability",), "sigmoid"))
            outputs[self.logits] = nodes[-1].outputs[0]
        return Graph(inputs, tuple(nodes), outputs)

    def remaining(self, info: Message) -> Message:
        """`info` without what the graph now does itself."""
        info = copied(info)
        for each in info.input:
            if each.name in self.colours:
                each.CopyFrom(pb.InputInfo(name=each.name, role=each.role, channels="RGB"))
        if self.logits:
            info.ClearField("logits")
        return info

    def both_forms(self, inputs: Blobs) -> tuple[Blobs, Blobs]:
        """The pictures that come nearest to these inputs of the network, and the inputs that they give."""
        for_file, for_net = dict(inputs), dict(inputs)
        for name, conv in self.colours.items():
            matrix = conv.weight[:, :, 0, 0]
            rgb = (np.moveaxis(inputs[name], 1, -1) - conv.bias) @ np.linalg.pinv(matrix).T
            for_file[name] = np.ascontiguousarray(rgb.round().clip(0, 255), np.uint8)
            for_net[name] = np.moveaxis(for_file[name] @ matrix.T + conv.bias, -1, 1)
        return for_file, for_net

    def finished(self, name: str, result: NDArray[Any]) -> NDArray[Any]:
        """What the file should give for one of the network's results."""
        return np.tanh(result / 2) / 2 + 0.5 if name == self.logits else result


def _colour_step(info: Message, shape: Shape) -> Conv:
    check_input(info, shape)
    if info.normalize:
        raise CaffeCompatError(f"input {info.name!r} is divided by its largest value, which cannot be built in")
    mean, scale = mean_and_scale(info)
    matrix = _FROM_RGB[enum_name(info, "channels")][:, :, None, None]
    return Conv((matrix * scale[:, None]).astype(np.float32), (-mean * scale).ravel())
