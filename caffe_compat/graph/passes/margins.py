"""Skip the part of a wide pad that the picture never reaches.

A Convolution that pads by more than its kernel, as in FCN and HED, makes a band of identical rows near the top and
bottom, and of identical columns near the sides. Later windows eat into the band from both edges, but what is left of it
stays identical. So the pad is narrowed until just enough of the band remains, and the rest is put back later.
"""

from collections import defaultdict
from dataclasses import dataclass, replace

from caffe_compat.graph.graph import Editor, Graph, Node
from caffe_compat.graph.ops import Affine, Conv, Pool, PRelu, Relu, RepeatLines
from caffe_compat.schema.geometry import POINT, Window


@dataclass(frozen=True)
class _Band:
    """At any size and on all four sides, the lines from `start` up to `stop` pixels inside are identical."""

    start: int
    stop: int
    # The stride of the blob, in pixels of the padded Conv's output.
    step: int = 1

    def after(self, window: Window) -> _Band:
        stride, extent = window.stride[0], max(window.extent)
        # At the far side, the last window may end up to a stride short of the pad's end.
        pads = [*window.before, *window.after, *(pad - stride + 1 for pad in window.after)]
        start, stop = -((-self.start - max(pads)) // stride), (self.stop + min(pads) - extent) // stride + 1
        return _Band(start, stop, self.step * stride)


@dataclass(frozen=True)
class _Cut:
    """A value that lacks `count` lines of the band on each side."""

    band: _Band
    count: int
    # Whether its maker is the widely padded Conv.
    first: bool = False


def narrow_margins(graph: Graph) -> Graph:
    """Follows the chain after each widely padded Conv. Lines are put back after a pooling, where blobs are smallest."""
    readers = defaultdict(list)
    for node in graph.nodes:
        readers[node.inputs[:1]].append(node)
    shapes = graph.shapes()
    cuts: dict[str, _Cut] = {}
    for node in graph.nodes:
        if node.outputs and node.outputs[0] not in cuts:
            cuts |= _chain_cuts(node, readers)
    # A narrow side branch, such as a side output, is cheaper to stretch than the blob that it reads.
    for node in graph.nodes:
        source = node.inputs[0] if len(node.inputs) == 1 else ""
        if source in cuts and _window(node) == POINT and shapes[node.outputs[0]][1] < shapes[source][1]:
            cuts.setdefault(node.outputs[0], replace(cuts[source], first=False))
    if not cuts:
        return graph
    # For each stand-in of a cut value, the narrow value that it stretches.
    narrow: dict[str, tuple[str, _Cut]] = {}

    def rule(node: Node, editor: Editor) -> str | None:
        cut, window = cuts.get(node.outputs[0]) if node.outputs else None, _window(node)
        if cut is None or window is None:
            return None
        op, value, lacking = node.op, node.inputs[0], cut.count * window.stride[0]
        if cut.first and isinstance(op, Conv):
            pads = tuple(pad - lacking for pad in window.before)
            op = replace(op, window=replace(window, before=pads, after=pads))
        else:
            value, had = narrow[value]
            if had.count > lacking:
                value = editor.add(RepeatLines(had.count - lacking, had.band.start), value)
        value = editor.add(op, value)
        whole = editor.add(RepeatLines(cut.count, cut.band.start), value)
        narrow[whole] = value, cut
        return whole

    return graph.rewritten(rule)


def _window(node: Node) -> Window | None:
    """The window of an operation that maps identical lines to identical lines."""
    if len(node.inputs) == 1 and isinstance(node.op, Conv | Pool) and node.op.window:
        return node.op.window if len(set(node.op.window.stride)) == 1 else None
    return POINT if isinstance(node.op, Affine | Relu | PRelu) else None


def _chain_cuts(first: Node, readers: dict[tuple[str, ...], list[Node]]) -> dict[str, _Cut]:
    window = _window(first)
    if window is None or not isinstance(first.op, Conv) or window.before != window.after:
        return {}
    # The pad itself is a band of zeros, which the Conv's window passes over without any further pad.
    band = _Band(0, min(window.before)).after(replace(window, before=(0, 0), after=(0, 0)))
    chain: list[tuple[str, _Band]] = []
    node = first
    while band.stop - band.start > 1:
        chain.append((node.outputs[0], band))
        onward = [(each, window) for each in readers[node.outputs] if (window := _window(each))]
        if not onward:
            break
        # The trunk is the reader with the widest window.
        node, window = max(onward, key=lambda pair: pair[1].kernel)
        band = band.after(window)

    # Each run of the chain up to a change of stride lacks as many pixels as its end can spare.
    cuts: dict[str, _Cut] = {}
    lacking = 0
    for index, (value, band) in reversed(list(enumerate(chain))):
        if index and band.step > chain[index - 1][1].step:
            lacking = (band.stop - band.start - 1) * band.step
        if lacking:
            cuts[value] = _Cut(band, lacking // band.step, first=not index)
    return cuts
