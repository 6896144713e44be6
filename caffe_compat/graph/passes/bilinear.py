"""Replace a Deconvolution that only enlarges with the enlarging itself, which is several times faster."""

import numpy as np

from caffe_compat.graph.graph import Editor, Graph, Node
from caffe_compat.graph.ops import Affine, Array, Deconv, Trim, Upsample
from caffe_compat.schema.geometry import Window

# With any other, resizing rounds the places of far pixels.
_FACTORS = (2, 4, 8, 16, 32, 64)


def upsample_bilinear(graph: Graph) -> Graph:
    """The weights decide, not the filler: each channel must reach only itself, through a multiple of the tent kernel.

    A Deconv that training has moved away from that is left alone.
    """
    return graph.rewritten(_rule)


def _rule(node: Node, editor: Editor) -> str | None:
    op = node.op
    gains = _gains(op) if isinstance(op, Deconv) else None
    if gains is None or not isinstance(op, Deconv):
        return None
    (value,), factor = node.inputs, op.window.stride[0]
    if (gains != 1).any():
        value = editor.add(Affine(gains, np.zeros_like(gains)), value)
    centred = op.window.kernel[0] % 2 == 0
    before, after = (factor // 2, factor // 2) if centred else (1, factor)
    value = editor.add(Trim((before, before), (after, after)), editor.add(Upsample(factor, centred), value))
    return editor.add(Affine(np.ones_like(gains), op.bias), value) if op.bias.any() else value


def _gains(op: Deconv) -> Array | None:
    """Each channel's multiple of the tent kernel, if the weights are no more than that."""
    factor, (channels, per_group) = op.window.stride[0], op.weight.shape[:2]
    size = op.window.kernel[0]
    if factor not in _FACTORS or size not in (2 * factor - 1, 2 * factor) or len(op.bias) != channels:
        return None
    if op.window != Window((size, size), (factor, factor)):
        return None
    own = op.weight[np.arange(channels), np.arange(channels) % per_group]
    taps = 1 - np.abs(np.arange(size) - (size - 1) / 2) / factor
    gains: Array = (own.sum((1, 2), np.float64) / factor**2).astype(np.float32)
    is_tent = np.allclose(own, gains[:, None, None] * np.outer(taps, taps), rtol=1e-6, atol=0)
    return gains if is_tent and np.count_nonzero(own) == np.count_nonzero(op.weight) else None
