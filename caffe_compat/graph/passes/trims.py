"""Make one cut of several in a row, since each costs a copy."""

from operator import add

from caffe_compat.graph.graph import Editor, Graph, Node
from caffe_compat.graph.ops import Crop, Trim


def merge_trims(graph: Graph) -> Graph:
    """A Trim joins the Trim, or the Crop of rows and columns, that follows it."""
    return graph.rewritten(_rule)


def _rule(node: Node, editor: Editor) -> str | None:
    earlier = editor.sole_maker(node.inputs[0]) if node.inputs else None
    if earlier is None or not isinstance(trim := earlier.op, Trim):
        return None
    match node.op:
        case Trim(before, after):
            merged = Trim(
                tuple(map(add, trim.before, before, strict=True)), tuple(map(add, trim.after, after, strict=True))
            )
            return editor.add(merged, *earlier.inputs)
        case Crop((top, left)):
            return editor.add(Crop((top + trim.before[0], left + trim.before[1])), *earlier.inputs, node.inputs[1])
    return None
