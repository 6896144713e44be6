"""A graph as an ONNX model with Caffe's blob names."""

from collections.abc import Collection, Sequence
from importlib.metadata import version

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from caffe_compat.converters.onnx.session import NotExportable
from caffe_compat.converters.onnx.writer import Writer
from caffe_compat.errors import located
from caffe_compat.graph.free_axes import FreeAxes
from caffe_compat.graph.graph import Graph, Node
from caffe_compat.graph.ops import Opaque

OLDEST_OPSET = 13
# The one that torch's exporter writes without converting.
DEFAULT_OPSET = 18
_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_FLOAT32 = np.dtype(np.float32)


def build_model(
    graph: Graph,
    free_axes: FreeAxes,
    opset: int = DEFAULT_OPSET,
    dtype: DTypeLike = np.float32,
    pictures: Collection[str] = (),
) -> onnx.ModelProto:
    """`graph` may be an optimised form of the one that `free_axes` were found for.

    Inputs and outputs are float32 whatever `dtype` is, except that the inputs in `pictures` are uint8 (N, H, W, 3).
    """
    free_axes = free_axes.of(graph)
    inputs = [_declared(ir.Value(), name, free_axes.dimensions(name), name in pictures) for name in graph.inputs]
    writer = Writer(ir.Graph(inputs, [], nodes=[], opset_imports={"": opset}, name="network"))
    values = _Values(writer, free_axes, np.dtype(dtype))
    for name, given in zip(graph.inputs, inputs, strict=True):
        writer.blob = name
        if name in pictures:
            given = writer.node("Transpose", writer.cast(given, np.float32), perm=[0, 3, 1, 2])
        values.add(name, given, _FLOAT32)
    if graph.opaque:
        from caffe_compat.converters.onnx.tracing import TracedLayers  # takes seconds to import

        traced = TracedLayers(graph.opaque, free_axes, writer.graph)
    for node in graph.nodes:
        writer.blob, writer.dtype = node.outputs[0].partition("~")[0], values.dtype_for(node)
        with located(node.origin):
            reads = values.read_by(node)
            made = (
                traced.connect(reads, len(node.outputs))
                if isinstance(node.op, Opaque)
                else node.op.to_onnx(writer, *reads)
            )
        for name, value in zip(node.outputs, made if isinstance(made, Sequence) else [made], strict=True):
            values.add(name, value, writer.dtype)
    for blob, name in graph.outputs.items():
        # ONNX cannot give an output the name of an input, as a layer that works in place on that input does.
        writer.blob = f"{blob}_out" if blob in graph.inputs else blob
        output = writer.node("Identity", values.get(name, _FLOAT32))
        writer.graph.outputs.append(_declared(output, writer.blob, free_axes.dimensions(name)))

    if sum(each.const_value.nbytes for each in writer.graph.initializers.values() if each.const_value) > _MAX_BYTES:
        raise NotExportable("its weights are over the 2 GB that one ONNX file holds")
    ir_version = max(onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]), 8)
    producer = {"producer_name": "caffe-compat", "producer_version": version("caffe-compat")}
    model = ir.Model(writer.graph, ir_version=ir_version, **producer)  # type: ignore[arg-type]
    if graph.opaque:
        model.graph.sort()
    return ir.serde.serialize_model(NameFixPass()(RemoveUnusedNodesPass()(model).model).model)


class _Values:
    """The ONNX form of each of the graph's values, in each type that something has asked for."""

    def __init__(self, writer: Writer, free_axes: FreeAxes, reduced: np.dtype) -> None:
        self._writer, self._free_axes, self._reduced = writer, free_axes, reduced
        self._forms: dict[str, dict[np.dtype, ir.Value]] = {}

    def add(self, name: str, value: ir.Value, dtype: np.dtype) -> None:
        self._forms[name] = {dtype: value}
        self._writer.shapes[value] = self._free_axes.fixed_shape(name)

    def get(self, name: str, dtype: np.dtype | None) -> ir.Value:
        """With no `dtype`, as it was made."""
        forms = self._forms[name]
        made = next(iter(forms.values()))
        if dtype is not None and dtype not in forms:
            forms[dtype] = self._writer.cast(made, dtype)
        return made if dtype is None else forms[dtype]

    def dtype_for(self, node: Node) -> np.dtype:
        read = [next(iter(self._forms[name])) for name in node.inputs[: node.op.first_size_input]]
        widest = np.result_type(*read) if read else _FLOAT32
        return {"reduced": self._reduced, "fp32": _FLOAT32, "inputs": widest}[node.op.precision]

    def read_by(self, node: Node) -> list[ir.Value]:
        count = len(node.inputs[: node.op.first_size_input])
        return [self.get(name, self._writer.dtype if index < count else None) for index, name in enumerate(node.inputs)]


def _declared(value: ir.Value, name: str, dimensions: list[int | str], picture: bool = False) -> ir.Value:
    value.name, value.type = name, ir.TensorType(ir.DataType.UINT8 if picture else ir.DataType.FLOAT)
    value.shape = ir.Shape([dimensions[axis] for axis in (0, 2, 3, 1)] if picture else dimensions)
    return value
