"""A Crop reads only the size of its second input. Taking that from an earlier blob frees the later one for fusion."""

from caffe_compat.graph.graph import Editor, Graph, Node
from caffe_compat.graph.ops import Conv, Crop


def crop_like_earlier(graph: Graph) -> Graph:
    """A Crop of rows and columns to a Conv's output goes by the Conv's input, if the two always have one size."""
    return graph.rewritten(_rule)


def _rule(node: Node, editor: Editor) -> str | None:
    maker = editor.maker(node.inputs[1]) if isinstance(node.op, Crop) and len(node.op.offsets) == 2 else None
    if maker is None or not isinstance(maker.op, Conv):
        return None
    window = maker.op.window
    keeps_size = window.stride == (1, 1) and window.positions((1, 1)) == (1, 1)
    return editor.add(node.op, node.inputs[0], maker.inputs[0]) if keeps_size else None
