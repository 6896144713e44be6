"""Let a Convolution add a shortcut and rectify as it writes, which saves two passes over the blob."""

from dataclasses import replace

from caffe_compat.rewrites.graph import Editor, Graph, Node
from caffe_compat.rewrites.ops import Combine, Conv, Rectify


def fuse_into_convolutions(graph: Graph) -> Graph:
    """A Conv takes in a sum of two and then a plain ReLU, unless its own output has another use."""
    return graph.rewritten(_rule)


def _rule(node: Node, editor: Editor) -> str | None:
    for index, value in enumerate(node.inputs):
        earlier = editor.sole_maker(value)
        if earlier is None or not isinstance(conv := earlier.op, Conv) or conv.rectified:
            continue
        if isinstance(node.op, Rectify) and not node.op.slopes.any():
            return editor.add(replace(conv, rectified=True), *earlier.inputs)
        if node.op == Combine("sum") and len(node.inputs) == 2 and len(earlier.inputs) == 1:
            return editor.add(conv, *earlier.inputs, node.inputs[1 - index])
    return None
