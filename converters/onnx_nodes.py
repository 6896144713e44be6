"""Each operation of a graph as standard ONNX nodes, valid from opset 13 on and at any size."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from caffe_compat.rewrites import ops
from caffe_compat.rewrites.axes import Freedom
from caffe_compat.rewrites.graph import Node

_TO_THE_END = 2**31 - 1


class Writer:
    """Collects nodes and constants under names that are all different."""

    def __init__(self, freedom: Freedom, opset: int, dtype: DTypeLike, reserved: Iterable[str]) -> None:
        self.freedom = freedom
        self.opset = opset
        self.dtype = np.dtype(dtype)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        # What the next names start with.
        self.stem = ""
        self._taken = set(reserved)

    def fresh(self, kind: str) -> str:
        name = f"{self.stem}/{kind}_{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Append a node, and give the name that it shares with its output."""
        name = self.fresh(kind)
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype or self.dtype), self.fresh("constant")))
        return self.constants[-1].name

    def integers(self, values: ArrayLike) -> str:
        return self.constant(values, np.int64)

    def cast(self, name: str, dtype: DTypeLike) -> str:
        return self.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def slice(self, name: str, starts: Sequence[int], stops: Sequence[int] | str, axes: Iterable[int]) -> str:
        stops = stops if isinstance(stops, str) else self.integers(stops)
        return self.node("Slice", name, self.integers(starts), stops, self.integers(list(axes)))

    def write(self, node: Node, inputs: Sequence[str]) -> str:
        """Append the nodes for an operation that reads those ONNX values, and give its result."""
        x, shape = inputs[0], self.freedom.trials[0][node.inputs[0]]
        match op := node.op:
            case ops.Conv():
                y = self._filter("Conv", op, x)
                y = self.node("Add", y, inputs[1]) if len(inputs) > 1 else y
                return self.node("Relu", y) if op.rectified else y
            case ops.Deconv():
                return self._filter("ConvTranspose", op, x)
            case ops.Dense():
                rows = x if len(shape) == 2 else self.node("Flatten", x, axis=1)
                return self.node("Gemm", rows, self.constant(op.weight), self.constant(op.bias), transB=1)
            case ops.Pool(kind, None):
                return self.node("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)
            case ops.Pool("max", ops.Sliding() as window):
                return self.node("MaxPool", x, **_window(window))
            case ops.Pool(kind, ops.Sliding() as window):
                return self.node("AveragePool", x, count_include_pad=int(kind == "padded mean"), **_window(window))
            case ops.Enlarge(factor, centred):
                padded = self.node("Pad", x, self.integers([0, 0, 1, 1] * 2))
                scales = self.constant([1, 1, factor, factor], np.float32)
                places = "half_pixel" if centred else "asymmetric"
                return self.node("Resize", padded, "", scales, mode="linear", coordinate_transformation_mode=places)
            case ops.Shuffle(factor):
                return self.node("DepthToSpace", x, blocksize=factor, mode="CRD")
            case ops.Trim(before, after):
                return self.slice(x, before, [-count or _TO_THE_END for count in after], (2, 3))
            case ops.Crop(offsets):
                return self._crop(offsets, x, inputs[1], node.inputs[1])
            case ops.Channels(start, stop):
                return self.slice(x, [start], [stop], [1])
            case ops.Affine(scale, shift):
                if (scale != 1).any():
                    x = self.node("Mul", x, self.constant(ops.per_channel(scale, len(shape))))
                return self.node("Add", x, self.constant(ops.per_channel(shift, len(shape))))
            case ops.Rectify(slopes) if len(slopes) > 1:
                return self.node("PRelu", x, self.constant(ops.per_channel(slopes, len(shape))))
            case ops.Rectify(slopes):
                return self.node("LeakyRelu", x, alpha=float(slopes[0])) if slopes[0] else self.node("Relu", x)
            case ops.Sigmoid():
                return self.node("Sigmoid", x)
            case ops.Softmax(axis):
                return self.node("Softmax", x, axis=axis)
            case ops.Combine(how):
                pairwise = {"sum": "Add", "product": "Mul", "max": "Max"}[how]
                return reduce(lambda a, b: self.node(pairwise, a, b), inputs)
            case ops.Concat(axis):
                return self.node("Concat", *inputs, axis=axis)
        raise NotImplementedError(op)

    def _filter(self, kind: str, op: ops.Conv | ops.Deconv, x: str) -> str:
        settings = {"group": op.groups, "dilations": op.window.dilation} | _window(op.window)
        return self.node(kind, x, self.constant(op.weight), self.constant(op.bias), **settings)

    def _crop(self, offsets: Sequence[int], x: str, reference: str, reference_value: str) -> str:
        shape = self.freedom.trials[0][reference_value]
        axes = range(len(shape) - len(offsets), len(shape))
        if not set(axes).intersection(self.freedom.varying(reference_value)):
            return self.slice(x, offsets, [shape[a] + offset for a, offset in zip(axes, offsets, strict=True)], axes)
        # Two cuts and no arithmetic on sizes, which a GPU provider would hand to the CPU.
        if any(offsets):
            x = self.slice(x, offsets, [_TO_THE_END] * len(axes), axes)
        if self.opset >= 15:
            sizes = self.node("Shape", reference, start=axes.start)
        else:
            sizes = self.node("Gather", self.node("Shape", reference), self.integers(list(axes)))
        return self.slice(x, [0] * len(axes), sizes, axes)


def _window(window: ops.Sliding) -> dict[str, Any]:
    return {"kernel_shape": window.kernel, "strides": window.stride, "pads": window.before + window.after}
