"""A graph as an ONNX model with Caffe's blob names."""

from collections.abc import Collection, Iterable
from graphlib import TopologicalSorter
from importlib.metadata import version

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import TensorProto, helper

from caffe_compat.converters.onnx_nodes import Writer
from caffe_compat.converters.onnx_session import NotExportable
from caffe_compat.rewrites.axes import Freedom
from caffe_compat.rewrites.graph import Graph
from caffe_compat.rewrites.ops import Opaque

OLDEST_OPSET = 13
# The one that torch's exporter writes without converting.
DEFAULT_OPSET = 18
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes


def build_model(
    graph: Graph,
    freedom: Freedom,
    opset: int = DEFAULT_OPSET,
    dtype: DTypeLike = np.float32,
    pictures: Collection[str] = (),
) -> onnx.ModelProto:
    """`graph` may be a rewritten form of the one that `freedom` was found for.

    Inputs and outputs are float32 whatever `dtype` is, except that the inputs in `pictures` are uint8 (N, H, W, 3).
    Opaque layers stay in float32 too, as some pass indices.
    """
    freedom = freedom.of(graph)
    # ONNX cannot give an output the name of an input, as a layer that works in place on that input does.
    outputs = {(f"{blob}_out" if blob in graph.inputs else blob): value for blob, value in graph.outputs.items()}
    writer = Writer(freedom, opset, dtype, reserved=[*graph.inputs, *outputs])
    values = _Values(writer)
    for name in graph.inputs:
        writer.stem = name
        planar = (
            writer.node("Transpose", writer.cast(name, np.float32), perm=[0, 3, 1, 2]) if name in pictures else name
        )
        values.add(name, planar, np.float32)

    traced = onnx.ModelProto()
    if graph.opaque:
        from caffe_compat.converters.onnx_tracing import trace  # takes seconds to import

        traced = onnx.compose.add_prefix(trace(graph.opaque, freedom, opset), f"{writer.fresh('traced')}/")
    bottoms, tops = iter(traced.graph.input), iter(traced.graph.output)
    for node in graph.nodes:
        writer.stem = node.outputs[0].partition("~")[0]
        if isinstance(node.op, Opaque):
            for value in node.inputs:
                writer.nodes.append(helper.make_node("Identity", [values.get(value, np.float32)], [next(bottoms).name]))
            for value in node.outputs:
                values.add(value, next(tops).name, np.float32)
        else:
            values.add(node.outputs[0], writer.write(node, [values.get(each, dtype) for each in node.inputs]), dtype)
    for name, value in outputs.items():
        writer.nodes.append(helper.make_node("Identity", [values.get(value, np.float32)], [name]))

    constants = [*writer.constants, *traced.graph.initializer]
    if sum(constant.ByteSize() for constant in constants) > _MAX_BYTES:
        raise NotExportable("its weights are over the 2 GB that one ONNX file holds")
    opsets = list(traced.opset_import) or [helper.make_opsetid("", opset)]
    model = helper.make_model(
        helper.make_graph(
            [*writer.nodes, *traced.graph.node],
            "network",
            [_declared(name, freedom.dimensions(name), name in pictures) for name in graph.inputs],
            [_declared(name, freedom.dimensions(value)) for name, value in outputs.items()],
        ),
        opset_imports=opsets,
        functions=traced.functions,
        ir_version=max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 8),
        producer_name="caffe-compat",
        producer_version=version("caffe-compat"),
    )
    if graph.opaque:
        _sort(model.graph)
    model.graph.initializer.extend(constants)
    return model


class _Values:
    """The ONNX name of each of the graph's values, in each type that something has asked for."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._names: dict[str, dict[str, str]] = {}

    def add(self, value: str, name: str, dtype: DTypeLike) -> None:
        self._names[value] = {np.dtype(dtype).name: name}

    def get(self, value: str, dtype: DTypeLike) -> str:
        names, kind = self._names[value], np.dtype(dtype).name
        if kind not in names:
            names[kind] = self._writer.cast(next(iter(names.values())), dtype)
        return names[kind]


def _declared(name: str, dimensions: list[int | str], picture: bool = False) -> onnx.ValueInfoProto:
    if picture:
        return helper.make_tensor_value_info(name, TensorProto.UINT8, [dimensions[axis] for axis in (0, 2, 3, 1)])
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, dimensions)


def _sort(graph: onnx.GraphProto) -> None:
    """Put each node after those that it reads."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    earlier = {
        index: {makers[name] for name in _reads(node) if name in makers} for index, node in enumerate(graph.node)
    }
    nodes = [graph.node[index] for index in TopologicalSorter(earlier).static_order()]
    graph.ClearField("node")
    graph.node.extend(nodes)


def _reads(node: onnx.NodeProto) -> Iterable[str]:
    """With what the bodies of an If or a Loop read."""
    return [
        *node.input,
        *(name for attribute in node.attribute for inner in attribute.g.node for name in _reads(inner)),
    ]
