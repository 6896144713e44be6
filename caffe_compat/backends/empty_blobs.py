"""Refusing inputs that are too small for an ONNX file. ONNX Runtime would divide by zero, which ends the process."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import explained
from caffe_compat.schema.shapes import Shape, show_shape

_POOLS = ("AveragePool", "LpPool", "MaxPool")
# Larger constants are weights, whose values tell no shape.
_LARGEST_KEPT = 64


class EmptyBlobGuard:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._passed: list[Mapping[str, Shape]] = []

    def check(self, shapes: Mapping[str, Shape]) -> None:
        if any(_covers(shapes, passed) for passed in self._passed):
            return
        if self._outline is not None:
            self._infer(shapes)
        self._passed = [shapes, *(passed for passed in self._passed if not _covers(passed, shapes))]

    @cached_property
    def _outline(self) -> Any:
        """The model without its weights' values, or None if it has no pooling."""
        import onnx

        with explained("read", self._path):
            model = onnx.load_model(self._path, "protobuf", load_external_data=False)
        for constant in model.graph.initializer:
            if len(constant.raw_data) > 8 * _LARGEST_KEPT:
                constant.CopyFrom(
                    onnx.TensorProto(name=constant.name, dims=constant.dims, data_type=constant.data_type)
                )
        for field in ("output", "value_info"):
            model.graph.ClearField(field)
        # A copy, because a message keeps the memory of what was cleared.
        pools = any(node.op_type in _POOLS for node in model.graph.node)
        return model.SerializeToString() if pools else None

    def _infer(self, shapes: Mapping[str, Shape]) -> None:
        import onnx

        model = onnx.ModelProto.FromString(self._outline)
        for given in model.graph.input:
            for axis, size in zip(given.type.tensor_type.shape.dim, shapes.get(given.name, ()), strict=False):
                axis.dim_value = size
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
        found = {each.name: each.type.tensor_type.shape.dim for each in graph.value_info}
        for node in (node for node in graph.node if node.op_type in _POOLS):
            if any(axis.HasField("dim_value") and axis.dim_value < 1 for axis in found.get(node.output[0], ())):
                sizes, name = show_shape(*shapes.values()), node.name or node.output[0]
                raise CaffeCompatError(f"{self._path}: an input of {sizes} is too small for {name!r}")


def _covers(larger: Mapping[str, Shape], smaller: Mapping[str, Shape]) -> bool:
    return all(a >= b for name, shape in larger.items() for a, b in zip(shape, smaller[name], strict=False))
