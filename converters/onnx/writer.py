"""Appending ONNX nodes and constants to a graph. The operations' `to_onnx` methods write with this."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike


class Writer:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self.opset = graph, graph.opset_imports[""]
        # The type of the node that is being written, and the blob that it is named after.
        self.dtype, self.blob = np.dtype(np.float32), ""
        # For the operations' inputs: each axis's size, or None if it varies.
        self.shapes: dict[ir.Value, tuple[int | None, ...]] = {}

    def node(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Its output or outputs. Floats and arrays become constants of the node's type; ints and tuples, int64."""
        values = [each if each is None or isinstance(each, ir.Value) else self._literal(each) for each in inputs]
        node = ir.node(kind, values, attributes, num_outputs=outputs, name=f"{self.blob}/{kind}_{len(self.graph)}")
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}_{index}" if index else node.name
        self.graph.append(node)
        return node.outputs[0] if outputs == 1 else node.outputs

    def _literal(self, values: Any) -> ir.Value:
        if isinstance(values, float):  # the lowest float32 stands for any type's
            values = np.clip(values, np.finfo(self.dtype).min, np.finfo(self.dtype).max)
        return self.constant(values, np.int64 if isinstance(values, int | tuple | list) else self.dtype)

    def constant(self, values: Any, dtype: DTypeLike) -> ir.Value:
        name = f"{self.blob}/constant_{len(self.graph.initializers)}"
        value = ir.Value(name=name, const_value=ir.Tensor(np.asarray(values, dtype), name=name))
        self.graph.register_initializer(value)
        return value

    def cast(self, value: ir.Value, dtype: DTypeLike) -> Any:
        result = self.node("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(dtype))))
        if value in self.shapes:
            self.shapes[result] = self.shapes[value]
        return result

    def integers(self, value: ir.Value) -> Any:
        """As int64. Those that were cast to floats are taken from before, since a runtime may round floats to bf16."""
        maker = value.producer()
        return self.cast(maker.inputs[0] or value if maker and maker.op_type == "Cast" else value, np.int64)

    def shape(self, value: ir.Value) -> tuple[int | None, ...]:
        return self.shapes[value]

    def sizes(self, value: ir.Value, start: int, stop: int) -> Any:
        """The lengths of those axes, as int64."""
        if all(lengths := self.shapes[value][start:stop]):
            return self.constant(lengths, np.int64)
        return self.slice(self.node("Shape", value), (start,), (stop,), [0])

    def slice(self, value: ir.Value, starts: Any, stops: Any, axes: Iterable[int]) -> Any:
        return self.node("Slice", value, starts, stops, tuple(axes))

    def reduce(self, kind: str, value: ir.Value, axes: Sequence[int]) -> Any:
        """The axes stay, with length 1."""
        if kind == "Sum" or self.opset >= 18:
            return self.node(f"Reduce{kind}", value, tuple(axes))
        return self.node(f"Reduce{kind}", value, axes=axes)
