"""Make one 1x1 Convolution of two in a row."""

from dataclasses import replace

from caffe_compat.graph.graph import Editor, Graph, Node
from caffe_compat.graph.ops import Conv
from caffe_compat.schema.geometry import POINT


def merge_projections(graph: Graph) -> Graph:
    """Two with a narrow blob between them stay apart, as their product would take more arithmetic."""
    return graph.rewritten(_rule)


def _rule(node: Node, editor: Editor) -> str | None:
    earlier = editor.sole_maker(node.inputs[0]) if node.inputs else None
    if earlier is None or not isinstance(first := earlier.op, Conv) or not isinstance(second := node.op, Conv):
        return None
    if any((each.window, each.groups) != (POINT, 1) for each in (first, second)) or first.relu or earlier.inputs[1:]:
        return None
    if second.outputs * first.weight.shape[1] > first.weight.size + second.weight.size:
        return None
    mix = second.weight[:, :, 0, 0]
    merged = replace(
        second, weight=(mix @ first.weight[:, :, 0, 0])[:, :, None, None], bias=mix @ first.bias + second.bias
    )
    return editor.add(merged, *earlier.inputs, *node.inputs[1:])
