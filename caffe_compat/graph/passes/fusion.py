"""Let a Convolution add a shortcut and apply a ReLU as it writes, which saves two passes over the blob."""

from dataclasses import replace

from caffe_compat.graph.graph import Editor, Graph, Node
from caffe_compat.graph.ops import Combine, Conv, Relu


def fuse_into_convolutions(graph: Graph) -> Graph:
    """A Conv takes in a sum of two and then a plain ReLU, unless its own output has another use."""
    return graph.rewritten(_rule)


def _rule(node: Node, editor: Editor) -> str | None:
    for index, value in enumerate(node.inputs):
        earlier = editor.sole_maker(value)
        if earlier is None or not isinstance(conv := earlier.op, Conv) or conv.relu:
            continue
        if node.op == Relu():
            return editor.add(replace(conv, relu=True), *earlier.inputs)
        if node.op == Combine("sum") and len(node.inputs) == 2 and len(earlier.inputs) == 1:
            return editor.add(conv, *earlier.inputs, node.inputs[1 - index])
    return None
