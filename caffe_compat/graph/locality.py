"""How far each output pixel sees, which decides whether and how a large picture can be run in tiles."""

import json
import math
from dataclasses import asdict, dataclass
from fractions import Fraction

from caffe_compat.graph import ops
from caffe_compat.graph.graph import Graph
from caffe_compat.schema.geometry import Reach


@dataclass(frozen=True)
class Span:
    """Along one axis of a blob that is computed from a tile, the pixels that the tile's cut edges did not affect.

    For a tile of `size` pixels they run from `start` up to `size * scale + stop`.
    """

    scale: Fraction = Fraction(1)
    start: Fraction = Fraction(0)
    stop: Fraction = Fraction(0)

    def through(self, reach: Reach) -> Span:
        start = max((self.start - 1 - reach.first) // reach.step + 1, 0)
        return Span(self.scale / reach.step, Fraction(start), (self.stop - reach.last) / reach.step - reach.cut)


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
    def from_json(cls, text: str) -> Locality:
        fields = json.loads(text)
        outputs = {
            name: tuple(Span(**{key: Fraction(value) for key, value in span.items()}) for span in spans)
            for name, spans in fields["outputs"].items()
        }
        return cls(tuple(fields["period"]), outputs, fields["values_per_pixel"])


def find_locality(graph: Graph) -> Locality | None:
    """None if some operation sees the whole picture or batch, or might. No pass has rewritten the graph."""
    shapes = graph.shapes()
    if any(len(shape) != 4 for shape in shapes.values()) or len({shape[2:] for shape in graph.inputs.values()}) != 1:
        return None
    # Indices count from the tile's corner, so they mean something only to an Unpool in the same tile.
    indices = {node.outputs[1] for node in graph.nodes if isinstance(node.op, ops.PoolWithIndices)}
    readers = [node.inputs[:: 2 if isinstance(node.op, ops.Unpool) else 1] for node in graph.nodes]
    if any(indices.intersection(values) for values in (*readers, graph.outputs.values())):
        return None
    spans: dict[str, Spans] = dict.fromkeys(graph.inputs, (Span(), Span()))

    def density(value: str) -> Fraction:
        # Runtimes store channels in blocks of up to 16.
        return math.ceil(shapes[value][1] / 16) * 16 * spans[value][0].scale * spans[value][1].scale

    peak = alive = Fraction(sum(map(density, graph.inputs)))
    for node, spent in graph.lifetimes():
        rows, columns = (_span(node.op, axis, [spans[name][axis] for name in node.inputs]) for axis in (0, 1))
        if rows is None or columns is None:
            return None
        spans |= dict.fromkeys(node.outputs, (rows, columns))
        alive += sum(map(density, node.outputs))
        peak = max(peak, alive)
        alive -= sum(map(density, spent))
    period = tuple(math.lcm(*(each[axis].scale.denominator for each in spans.values())) for axis in (0, 1))
    return Locality(period, {blob: spans[value] for blob, value in graph.outputs.items()}, float(peak))


def _span(op: ops.Op, axis: int, inputs: list[Span]) -> Span | None:
    reach = op.reach(axis)
    if reach is None:
        return None
    read = [span if reach == Reach() else span.through(reach) for span in inputs[: op.first_size_input]]
    spans = [*read, *inputs[len(read) :]]
    if any(span.scale != read[0].scale for span in spans):
        return None
    return Span(read[0].scale, max(span.start for span in read), min(span.stop for span in spans))
