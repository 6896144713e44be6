"""Operations that only the kernels have, each of which saves a pass over a blob."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from caffe_compat.graph import ops
from caffe_compat.graph.graph import Editor, Graph, Node
from caffe_compat.graph.ops.base import Pointwise
from caffe_compat.schema.geometry import POINT
from caffe_compat.schema.shapes import Shape

Activation = ops.Relu | ops.Clip | ops.Sigmoid | ops.Gelu


@dataclass(frozen=True, eq=False)
class ActivatedConv(ops.Conv):
    activation: Activation | None = None


@dataclass(frozen=True, eq=False)
class Elementwise(Pointwise):
    """A Combine has two inputs."""

    first: ops.Affine | ops.Combine | None
    activation: Activation | ops.PRelu | None

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return self.first.shapes(*inputs) if self.first else [inputs[0]]


@dataclass(frozen=True, eq=False)
class Separable(ops.Op):
    """A depthwise Conv with the Conv before it, the 1x1 Conv after it, or both. A second input is the last's addend."""

    before: ActivatedConv | None
    depthwise: ActivatedConv
    after: ActivatedConv | None = None

    @property
    def convs(self) -> list[ActivatedConv]:
        return list(filter(None, (self.before, self.depthwise, self.after)))

    def shapes(self, *inputs: Shape) -> list[Shape]:
        return [reduce(lambda shape, conv: conv.shapes(shape)[0], self.convs, inputs[0])]


@dataclass(frozen=True)
class SubpixelsToSpace(ops.DepthToSpace):
    """With the channels in the order sub-row, sub-column, channel, so that whole pixels move."""


def fused(graph: Graph) -> Graph:
    """What follows from sizes and weights alone, such as prior boxes, gets no kernel: a plan works it out once."""
    varying = set(graph.inputs)
    for node in graph.nodes:
        if isinstance(node.op, ops.Conv) or varying.intersection(node.inputs[: node.op.first_size_input]):
            varying.update(node.outputs)
    merged = graph.rewritten(lambda node, editor: _rule(node, editor) if varying.intersection(node.outputs) else None)
    return merged.rewritten(_separable)


def _separable(node: Node, editor: Editor) -> str | None:
    if not isinstance(op := node.op, ActivatedConv) or not (earlier := editor.sole_maker(node.inputs[0])):
        return None
    before, inputs = earlier.op, (*earlier.inputs, *node.inputs[1:])
    if len(earlier.inputs) > 1:
        return None
    if op.is_depthwise:
        fits = isinstance(before, ActivatedConv) and before.groups == 1 and before.outputs > 1
        return editor.add(Separable(before, op), *inputs) if fits else None  # type: ignore[arg-type]
    if op.window != POINT or op.groups > 1 or op.outputs == 1:
        return None
    if isinstance(before, Separable) and not before.after:
        return editor.add(replace(before, after=op), *inputs)
    if isinstance(before, ActivatedConv) and before.is_depthwise:
        return editor.add(Separable(None, before, op), *inputs)
    return None


def _rule(node: Node, editor: Editor) -> str | None:
    op = node.op
    if not node.inputs or len(editor.shapes[node.inputs[0]]) != 4:
        return None
    earlier = editor.sole_maker(node.inputs[0])
    before, its_inputs = (earlier.op, earlier.inputs) if earlier else (None, ())
    match op:
        case ops.Conv():
            return editor.add(ActivatedConv(**vars(op), activation=ops.Relu() if op.relu else None), *node.inputs)
        case ops.Affine():
            return editor.add(Elementwise(op, None), *node.inputs)
        case ops.Combine() if len(node.inputs) > 1:
            value = node.inputs[0]
            for other in node.inputs[1:]:
                value = editor.add(Elementwise(op, None), value, other)
            return value
        case ops.Relu() | ops.Clip() | ops.Sigmoid() | ops.Gelu() | ops.PRelu():
            takes_it = isinstance(before, Elementwise) or not isinstance(op, ops.PRelu)
            if isinstance(before, ActivatedConv | Elementwise) and before.activation is None and takes_it:
                return editor.add(replace(before, activation=op), *its_inputs)  # type: ignore[arg-type]
            return editor.add(Elementwise(None, op), *node.inputs)
        case ops.DepthToSpace(factor) if isinstance(before, ActivatedConv) and before.groups == len(its_inputs) == 1:
            order = np.arange(before.outputs).reshape(-1, factor**2).T.ravel()
            reordered = replace(before, weight=before.weight[order], bias=before.bias[order])
            return editor.add(SubpixelsToSpace(factor), editor.add(reordered, *its_inputs))
    return None
