"""Fold BatchNorm, Scale and the like into the weights of a neighbour."""

from dataclasses import replace

import numpy as np

from caffe_compat.graph.graph import Editor, Graph, Node
from caffe_compat.graph.ops import Affine, Conv, Deconv, Dense, Trim


def fold_affine(graph: Graph) -> Graph:
    """An Affine joins the Affine, Conv, Deconv or Dense before it, or else an unpadded Conv after it.

    It stays where the value between the two has another use, and before a padded Conv, whose zeros it must not shift.
    """
    return graph.rewritten(_into_earlier).rewritten(_into_later)


def _into_earlier(node: Node, editor: Editor) -> str | None:
    return _absorbed(node.op, node.inputs[0], editor) if isinstance(node.op, Affine) else None


def _absorbed(affine: Affine, value: str, editor: Editor) -> str | None:
    earlier = editor.sole_maker(value)
    if earlier is None:
        return None
    op, scale, shift = earlier.op, affine.scale, affine.shift
    match op:
        case Trim():
            inner = _absorbed(affine, earlier.inputs[0], editor)
            return inner and editor.add(op, inner)
        case Affine():
            return editor.add(Affine(*np.broadcast_arrays(op.scale * scale, op.shift * scale + shift)), *earlier.inputs)
        case Conv(relu=False) | Dense(axis=1) if len(earlier.inputs) == 1:
            weight = op.weight * scale.reshape(-1, *[1] * (op.weight.ndim - 1))
        case Deconv():
            scale = affine.for_channels(op.outputs).scale
            by_group = op.weight.reshape(op.groups, -1, *op.weight.shape[1:])
            weight = (by_group * scale.reshape(op.groups, 1, -1, 1, 1)).reshape(op.weight.shape)
        case _:
            return None
    return editor.add(replace(op, weight=weight, bias=op.bias * scale + shift), *earlier.inputs)


def _into_later(node: Node, editor: Editor) -> str | None:
    conv = node.op
    if not isinstance(conv, Conv) or conv.groups != 1 or any(conv.window.before + conv.window.after):
        return None
    earlier = editor.sole_maker(node.inputs[0])
    if earlier is None or not isinstance(earlier.op, Affine):
        return None
    affine = earlier.op.for_channels(conv.weight.shape[1])
    bias = conv.bias + (conv.weight.sum((2, 3), np.float64) @ affine.shift).astype(np.float32)
    weight = conv.weight * affine.scale[:, None, None]
    return editor.add(replace(conv, weight=weight, bias=bias), *earlier.inputs, *node.inputs[1:])
