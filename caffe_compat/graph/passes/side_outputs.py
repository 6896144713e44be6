"""Merge the 1x1 Convolution that fuses enlarged side outputs into the layers that make them."""

from dataclasses import replace

import numpy as np

from caffe_compat.graph.graph import Editor, Graph, Node
from caffe_compat.graph.ops import Affine, Array, Combine, Concat, Conv, Crop, Deconv, Op, Trim, Upsample
from caffe_compat.schema.geometry import POINT

# Bounds the recursion on long chains of sums.
_DEEPEST = 32


def merge_side_outputs(graph: Graph) -> Graph:
    """Mixing channels commutes with joining, cutting and enlarging, so it can be done first, on the small blobs.

    The mix stops at a value that has another use. It is not moved unless it passes an enlargement, nor if it would add
    channels on the way.
    """
    return graph.rewritten(_rule)


def _rule(node: Node, editor: Editor) -> str | None:
    conv = node.op
    if not isinstance(conv, Conv) or (conv.window, conv.groups, conv.relu) != (POINT, 1, False):
        return None
    passed = _passed(node.inputs[0], editor, _DEEPEST)
    enlarges = any(isinstance(op, Upsample | Deconv) for op, _ in passed)
    if len(node.inputs) > 1 or not enlarges or any(channels < len(conv.bias) for _, channels in passed):
        return None
    return _shifted(_mixed(node.inputs[0], conv.weight[:, :, 0, 0], editor, _DEEPEST), conv.bias, editor)


def _linear_maker(value: str, editor: Editor, depth: int) -> tuple[Node, tuple[str, ...]] | None:
    """The maker of `value`, if a mix can go into or through it, with the inputs that the mix goes on to."""
    node = editor.sole_maker(value) if depth else None
    if node is None:
        return None
    match node.op:
        case Concat(axis=1) | Combine(kind="sum"):
            return node, node.inputs
        case Upsample() | Trim() | Affine() | Crop(offsets=(_, _)):
            return node, node.inputs[:1]
        case Conv(groups=1, relu=False) | Deconv(groups=1) if len(node.inputs) == 1:
            return node, ()
    return None


def _passed(value: str, editor: Editor, depth: int) -> list[tuple[Op | None, int]]:
    """Each operation that a mix of `value` would meet, with the channels that it makes now."""
    channels, found = editor.shapes[value][1], _linear_maker(value, editor, depth)
    if found is None:
        return [(None, channels)]
    return [(found[0].op, channels), *(each for name in found[1] for each in _passed(name, editor, depth - 1))]


def _mixed(value: str, mix: Array, editor: Editor, depth: int) -> str:
    """`value` with its channels multiplied by the matrix `mix`."""
    found = _linear_maker(value, editor, depth)
    if found is None:
        return editor.add(Conv(mix[:, :, None, None].copy(), np.zeros(len(mix), np.float32)), value)
    node, onward = found
    match op := node.op:
        case Conv() | Deconv():
            rule = "mk,kcij->mcij" if isinstance(op, Conv) else "mk,ckij->cmij"
            return editor.add(replace(op, weight=np.einsum(rule, mix, op.weight), bias=mix @ op.bias), *node.inputs)
        case Affine():
            shift = mix @ op.for_channels(mix.shape[1]).shift
            return _shifted(_mixed(onward[0], mix * op.scale, editor, depth - 1), shift, editor)
        case Concat() | Combine():
            ends = np.cumsum([editor.shapes[name][1] for name in onward])
            parts = np.split(mix, ends[:-1], axis=1) if isinstance(op, Concat) else [mix] * len(onward)
            terms = [_mixed(name, part, editor, depth - 1) for name, part in zip(onward, parts, strict=True)]
            return editor.add(Combine("sum"), *terms)
    return editor.add(op, _mixed(onward[0], mix, editor, depth - 1), *node.inputs[1:])


def _shifted(value: str, shift: Array, editor: Editor) -> str:
    return editor.add(Affine(np.ones_like(shift), shift), value) if shift.any() else value
