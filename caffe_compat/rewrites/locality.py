"""How far each output pixel sees, which decides whether and how a large picture can be run in tiles."""

import json
import math
from dataclasses import asdict, dataclass
from fractions import Fraction

from caffe_compat.rewrites import ops
from caffe_compat.rewrites.graph import Graph, Node
from caffe_compat.schema.geometry import Window, read_window
from caffe_compat.schema.messages import Message, enum_name

_PIXEL_BY_PIXEL = frozenset(("AbsVal", "BNLL", "Clip", "ELU", "Exp", "Log", "Power", "Swish", "TanH", "Threshold"))


@dataclass(frozen=True)
class Span:
    """Along one axis of a blob that is computed from a tile, the pixels that the tile's cut edges did not affect.

    For a tile of `size` pixels they run from `start` up to `size * scale + stop`.
    """

    scale: Fraction = Fraction(1)
    start: Fraction = Fraction(0)
    stop: Fraction = Fraction(0)

    def through(self, extent: int, stride: int, pad: int) -> "Span":
        start = math.ceil((self.start + pad) / stride)
        return Span(self.scale / stride, Fraction(start), (self.stop + pad - extent + 1) / stride)

    def enlarged(self, factor: int, start: int, stop: int) -> "Span":
        return Span(self.scale * factor, max(self.start * factor + start, Fraction(0)), self.stop * factor + stop)


Spans = tuple[Span, ...]


@dataclass(frozen=True)
class Locality:
    """All inputs have one size. Each pair has a value for the rows and one for the columns."""

    # Tiles must start at multiples of this, so that every layer's windows fall as they do on the whole picture.
    period: tuple[int, ...]
    outputs: dict[str, Spans]
    # The most values that are alive at once, for each pixel of the input.
    values_per_pixel: float

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> "Locality":
        fields = json.loads(text)
        outputs = {
            name: tuple(Span(**{key: Fraction(value) for key, value in span.items()}) for span in spans)
            for name, spans in fields["outputs"].items()
        }
        return cls(tuple(fields["period"]), outputs, fields["values_per_pixel"])


def find_locality(graph: Graph) -> Locality | None:
    """None if some layer sees the whole picture or batch, or might. The graph is one that has not been rewritten."""
    shapes = graph.shapes()
    if any(len(shape) != 4 for shape in shapes.values()) or len({shape[2:] for shape in graph.inputs.values()}) != 1:
        return None
    spans: dict[str, Spans] = dict.fromkeys(graph.inputs, (Span(), Span()))

    def density(value: str) -> Fraction:
        # Runtimes store channels in blocks of up to 16.
        return math.ceil(shapes[value][1] / 16) * 16 * spans[value][0].scale * spans[value][1].scale

    # The window behind each mask of a Pooling.
    masks = {node.outputs[1]: layer.window for node, layer in graph.opaque if getattr(layer, "masked", False)}
    if any(not masks.keys().isdisjoint(node.inputs) for node in graph.nodes if not _unpools(node, masks)):
        return None  # a mask counts pixels from the tile's corner
    if not masks.keys().isdisjoint(graph.outputs.values()):
        return None

    peak = alive = Fraction(sum(map(density, graph.inputs)))
    for node, spent in graph.lifetimes():
        found = [_span(node, axis, [spans[name][axis] for name in node.inputs], masks) for axis in (0, 1)]
        known = tuple(span for span in found if span is not None)
        if len(known) < 2:
            return None
        spans |= dict.fromkeys(node.outputs, known)
        alive += sum(map(density, node.outputs))
        peak = max(peak, alive)
        alive -= sum(map(density, spent))
    period = tuple(math.lcm(*(each[axis].scale.denominator for each in spans.values())) for axis in (0, 1))
    return Locality(period, {blob: spans[value] for blob, value in graph.outputs.items()}, float(peak))


def _span(node: Node, axis: int, inputs: list[Span], masks: dict[str, Window]) -> Span | None:
    if not inputs:
        return None
    first = inputs[0]
    match op := node.op:
        case ops.Conv(window=window) | ops.Pool(window=window):
            return first.through(window.extent[axis], window.stride[axis], window.before[axis]) if window else None
        case ops.Deconv(window=window):
            stride, extent = window.stride[axis], window.extent[axis]
            return first.enlarged(stride, extent - stride, min(extent - stride, 0))
        case ops.Trim(before, after):
            # The trimmed end may have been unaffected, but it is gone.
            return first.enlarged(1, -before[axis], -before[axis] - after[axis])
        case ops.Crop(offsets) if len(offsets) == 2 and first.scale == inputs[1].scale:
            kept = first.enlarged(1, -offsets[axis], -offsets[axis])
            return Span(kept.scale, kept.start, min(kept.stop, inputs[1].stop))
        case ops.Affine() | ops.Rectify() | ops.Sigmoid() | ops.Channels() | ops.Combine():
            return _common(inputs)
        case ops.Concat(axis=1) | ops.Softmax(axis=1):
            return _common(inputs)
        case ops.Opaque() if _unpools(node, masks):
            pooling, pooled = masks[node.inputs[1]], _common(inputs[:2])
            stride, pad = pooling.stride[axis], pooling.pad[axis]
            spread = pooled and pooled.enlarged(stride, pooling.kernel[axis] - stride - pad, -pad)
            return spread and _common([spread, inputs[2]])
        case ops.Opaque():
            return _layer_span(op.layer.spec, axis, inputs)
    return None


def _unpools(node: Node, masks: dict[str, Window]) -> bool:
    """An Upsample reads values, a mask, and the blob whose size it restores."""
    is_upsample = isinstance(node.op, ops.Opaque) and node.op.layer.spec.type == "Upsample"
    return is_upsample and len(node.inputs) == 3 and node.inputs[1] in masks


def _layer_span(spec: Message, axis: int, inputs: list[Span]) -> Span | None:
    match spec.type:
        case "LRN":
            size = 1 if enum_name(spec.lrn_param, "norm_region") == "ACROSS_CHANNELS" else spec.lrn_param.local_size
            return inputs[0].through(size, 1, size // 2)
        case "ArgMax" if spec.argmax_param.HasField("axis") and spec.argmax_param.axis % 4 == 1:
            return inputs[0]
        case "Pooling" if not spec.pooling_param.global_pooling:
            window = read_window(spec.pooling_param)
            return inputs[0].through(window.kernel[axis], window.stride[axis], window.pad[axis])
    return _common(inputs) if spec.type in _PIXEL_BY_PIXEL else None


def _common(spans: list[Span]) -> Span | None:
    if len({span.scale for span in spans}) > 1:
        return None
    return Span(spans[0].scale, max(span.start for span in spans), min(span.stop for span in spans))
