"""Compute a Deconvolution as a Convolution with a channel for each sub-pixel, for which every back end is tuned."""

import numpy as np

from caffe_compat.graph.graph import Editor, Graph, Node
from caffe_compat.graph.ops import Conv, Deconv, DepthToSpace, Trim
from caffe_compat.schema.geometry import Window


def convolve_subpixels(graph: Graph) -> Graph:
    """A Deconv that is dilated, or whose strides differ or leave gaps, is left alone."""
    return graph.rewritten(_rule)


def _rule(node: Node, editor: Editor) -> str | None:
    op = node.op
    if not isinstance(op, Deconv) or op.window.dilation != (1, 1) or len(set(op.window.stride)) > 1:
        return None
    factor = op.window.stride[0]
    if factor > min(op.window.kernel):
        return None
    missing = tuple(-size % factor for size in op.window.kernel)
    weight = np.pad(op.weight, ((0, 0), (0, 0), (0, missing[0]), (0, missing[1])))
    rows, columns = (size // factor for size in weight.shape[2:])
    # Axes: group, input, output, tap row, sub-row, tap column, sub-column.
    taps = weight.reshape(op.groups, -1, weight.shape[1], rows, factor, columns, factor)[:, :, :, ::-1, :, ::-1]
    weight = taps.transpose(0, 2, 4, 6, 1, 3, 5).reshape(-1, taps.shape[1], rows, columns).copy()
    pads = (rows - 1, columns - 1)
    conv = Conv(weight, op.bias.repeat(factor**2), Window((rows, columns), before=pads, after=pads), op.groups)
    value = editor.add(conv, *node.inputs)
    if factor > 1:
        value = editor.add(DepthToSpace(factor), value)
    return editor.add(Trim((0, 0), missing), value) if any(missing) else value
