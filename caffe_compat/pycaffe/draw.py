"""A picture of a network's graph, with no Graphviz needed. Layers that work in place share one box."""

import io
import logging
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import PathLike, refuse_overwriting, write_bytes
from caffe_compat.models import ModelSource
from caffe_compat.pycaffe.graph_layout import lay_out
from caffe_compat.schema.messages import Message, copied, enum_name, pb
from caffe_compat.schema.state import active_layers, net_state
from caffe_compat.schema.upgrade import upgrade_syntax

logger = logging.getLogger(__name__)

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "dot")
DIRECTIONS = ("TB", "LR", "BT", "RL")
MAX_PIXELS = 60_000_000
# In points, for a monospaced font.
_FONT, _LETTER, _LINE, _GAP = 8, 4.82, 10.0, 16.0
_LONGEST_LINE, _MOST_LINES = 48, 8
# By a word in the layer's type.
_COLOURS = {
    "Data": "#e3e3e3",
    "Input": "#e3e3e3",
    "Loss": "#f6c9c4",
    "Deconvolution": "#d8cdee",
    "Convolution": "#c6dcf3",
    "InnerProduct": "#c6dcf3",
    "Pooling": "#cdebcf",
}
_OTHER_COLOUR = "#fcebc0"

Shapes = Sequence[Sequence[Sequence[int]]]


@dataclass
class _Box:
    lines: list[str]
    colour: str
    parents: list[int] = field(default_factory=list)


def draw_net(
    caffe_net: Message, rankdir: str = "LR", ext: str = "png", phase: int | None = None, display_lrm: bool = False
) -> bytes:
    """A NetParameter's picture, as the content of a file.

    With no `phase`, the layers of both are drawn. `display_lrm` adds each layer's learning rate multipliers.
    """
    net = copied(caffe_net)
    upgrade_syntax(net)
    layers = net.layer if phase is None else active_layers(net, net_state(net, pb.Phase.Name(phase)))
    return render(layers, ext, rankdir, with_rates=display_lrm)


def draw_net_to_file(
    caffe_net: Message, filename: PathLike, rankdir: str = "LR", phase: int | None = None, display_lrm: bool = False
) -> None:
    write_bytes(filename, draw_net(caffe_net, rankdir, Path(filename).suffix[1:], phase, display_lrm))


def draw_model(source: ModelSource, output: Path, phase: str, direction: str, shapes: Iterable[str] = ()) -> None:
    """With each blob's shape if the network can be built; one that cannot is drawn all the same."""
    from caffe_compat.inference.engine import open_engine
    from caffe_compat.layers.registry import LAYER_TYPES
    from caffe_compat.loading import read_source, shaped_net

    refuse_overwriting([output], filter(None, [source.path, source.weights]))
    _check_options(output.suffix[1:], direction)
    layers: Sequence[Message]
    sizes = None
    if source.is_onnx and not shapes:
        layers = open_engine(source, device="cpu").signature.net.layer
    else:
        definition, weights = read_source(source, download=False)
        layers = active_layers(definition.proto, net_state(definition.proto, phase, source.level, source.stages))
        try:
            steps = shaped_net(definition, source, phase, shapes, weights)[0].steps
            layers, sizes = [step.layer.spec for step in steps], [step.top_shapes for step in steps]
        except CaffeCompatError as error:
            if shapes:
                raise
            logger.warning("drawn without shapes, because of %s", error)
    for layer in (layer for layer in layers if layer.type in LAYER_TYPES):
        layer.bottom[:] = layer.bottom[: LAYER_TYPES[layer.type].listed_bottoms]
    write_bytes(output, render(layers, output.suffix[1:], direction, sizes))


def render(
    layers: Sequence[Message], kind: str, direction: str = "TB", shapes: Shapes | None = None, with_rates: bool = False
) -> bytes:
    _check_options(kind, direction)
    if not layers:
        raise CaffeCompatError("there are no Caffe layers to draw")
    boxes = _boxes(layers, shapes or [()] * len(layers), with_rates)
    return _dot(boxes, direction) if kind.lower() == "dot" else _picture(boxes, kind.lower(), direction)


def _check_options(kind: str, direction: str) -> None:
    if kind.lower() not in FORMATS:
        raise CaffeCompatError(f"cannot draw to a .{kind} file; there are {listing(FORMATS)}")
    if direction not in DIRECTIONS:
        raise CaffeCompatError(f"no direction {direction!r}; there are {listing(DIRECTIONS)}")


def _boxes(layers: Sequence[Message], shapes: Shapes, with_rates: bool) -> list[_Box]:
    boxes: list[_Box] = []
    makers: dict[str, list[int]] = {}
    read: set[int] = set()
    for layer, top_shapes in zip(layers, shapes, strict=True):
        parents = [box for name in layer.bottom for box in makers.get(name, ())]
        rates = (
            ["lr_mult " + ", ".join(f"{each.lr_mult:g}" for each in layer.param)] if with_rates and layer.param else []
        )
        in_place = len(parents) == 1 and layer.top == layer.bottom and parents[0] not in read
        if in_place and len(boxes[parents[0]].lines) < _MOST_LINES:
            boxes[parents[0]].lines += map(_line, [f"+ {layer.name} ({layer.type})", *rates])
            continue
        tops = [
            ("" if top == layer.name else f"{top} ") + "x".join(map(str, shape))
            for top, shape in zip(layer.top, top_shapes or [()] * len(layer.top), strict=True)
        ]
        lines = [layer.name, _settings(layer), *rates, *(f"→ {top.strip()}" for top in tops[: _MOST_LINES - 2] if top)]
        colour = next((colour for word, colour in _COLOURS.items() if word in layer.type), _OTHER_COLOUR)
        for top in layer.top:  # the data layers of two phases make the same blob
            makers[top] = [*([] if layer.bottom else makers.get(top, [])), len(boxes)]
        read.update(parents)
        boxes.append(_Box(list(map(_line, lines)), colour, parents))
    return boxes


def _settings(layer: Message) -> str:
    words = [layer.type]
    window = layer.convolution_param
    if layer.HasField("pooling_param"):
        window = layer.pooling_param
        words.append(enum_name(window, "pool") + " global" * window.global_pooling)
    given = {field.name: np.ravel(value).tolist() for field, value in window.ListFields() if not field.message_type}
    if kernel := given.get("kernel_size") or given.get("kernel_h", []) + given.get("kernel_w", []):
        words.append("x".join(map(str, kernel * 2 if len(kernel) == 1 else kernel)))
    words += [
        f"{key} {','.join(map(str, given[key]))}" for key in ("stride", "pad", "dilation", "group") if key in given
    ]
    if layer.crop_param.offset:
        words.append(f"offset {','.join(map(str, layer.crop_param.offset))}")
    return " ".join(words)


def _line(text: str) -> str:
    text = "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in text)
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 1] + "…"


def _dot(boxes: list[_Box], direction: str) -> bytes:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})
    lines = ["digraph {", f"  rankdir={direction}", '  node [shape=box style="filled,rounded" fontname=monospace]']
    for number, box in enumerate(boxes):
        label = "\n".join(box.lines).translate(escapes)
        lines.append(f'  {number} [label="{label}" fillcolor="{box.colour}"]')
        lines += [f"  {parent} -> {number}" for parent in box.parents]
    return "\n".join([*lines, "}\n"]).encode()


def _picture(boxes: list[_Box], kind: str, direction: str) -> bytes:
    from matplotlib import rc_context
    from matplotlib.collections import PathCollection, PolyCollection
    from matplotlib.figure import Figure
    from matplotlib.path import Path as Curve
    from matplotlib.transforms import Affine2D

    # Laid out as (along a row, from row to row), and turned at the end.
    sideways = direction in ("LR", "RL")
    sizes = np.array([(max(map(len, box.lines)) * _LETTER + 12, len(box.lines) * _LINE + 8) for box in boxes])
    sizes = sizes[:, ::-1] if sideways else sizes
    nodes, places = lay_out(sizes[:, 0].tolist(), [box.parents for box in boxes], _GAP)
    depths = np.zeros(max(node.row for node in nodes) + 1)
    np.maximum.at(depths, [node.row for node in nodes], sizes[:, 1])
    middles = np.cumsum(depths + 2 * _GAP) - depths / 2 - _GAP
    left = min(place.position - place.breadth / 2 for place in places) - _GAP
    extent = (max(place.position + place.breadth / 2 for place in places) + _GAP - left, (depths + 2 * _GAP).sum())

    def on_page(points: Any) -> Any:
        along, onward = np.array(points, float).T - np.array([left, 0]).reshape(2, *[1] * (np.ndim(points) - 1))
        onward = extent[1] - onward if direction in ("TB", "RL") else onward
        return np.array([onward, extent[0] - along] if sideways else [along, onward]).T

    reach = dict(zip(nodes, sizes[:, 1] / 2, strict=True))
    curves, arrows = [], []
    for lower in places:
        for upper in lower.above:
            start, end = middles[upper.row] + depths[upper.row] / 2, middles[lower.row] - depths[lower.row] / 2
            tip, (a, b) = middles[lower.row] - reach.get(lower, 0), (upper.position, lower.position)
            bend = [(a, start), (a, start + _GAP), (b, end - 1.3 * _GAP), (b, end - 5)]
            codes = [Curve.MOVETO, Curve.LINETO, *[Curve.CURVE4] * 3, Curve.LINETO]
            curves.append(Curve(on_page([(a, middles[upper.row]), *bend, (b, tip)]), codes))
            arrows += [on_page([(b, tip), (b - 2.5, tip - 6), (b + 2.5, tip - 6)])] * (lower in reach)
    centres = np.array([(node.position, middles[node.row]) for node in nodes])
    corners = centres[:, None] + sizes[:, None] / 2 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])

    width, height = np.array(extent[::-1] if sideways else extent) / 72
    dpi = min(144, (MAX_PIXELS / width / height) ** 0.5, 65_000 / max(width, height))
    if dpi < 50 and kind not in ("svg", "pdf"):
        raise CaffeCompatError(f"this graph is too large to read as a .{kind} picture; write .svg, .pdf or .dot")
    figure = Figure((width, height))
    points: dict[str, Any] = {"transform": Affine2D().scale(1 / 72) + figure.dpi_scale_trans}
    figure.add_artist(PathCollection(curves, facecolors="none", edgecolors="#555555", linewidths=0.8, **points))
    figure.add_artist(PolyCollection(arrows, facecolors="#555555", **points))
    colours = [box.colour for box in boxes]
    figure.add_artist(
        PolyCollection(on_page(corners), facecolors=colours, edgecolors="#555555", linewidths=0.6, **points)
    )
    style: dict[str, Any] = {
        "family": "DejaVu Sans Mono",
        "size": _FONT,
        "ha": "center",
        "va": "center",
        "parse_math": False,
    }
    for box, (x, y) in zip(boxes, on_page(centres), strict=True):
        for number, line in enumerate(box.lines):
            rise = ((len(box.lines) - 1) / 2 - number) * _LINE
            figure.text(x, y + rise, line, weight="normal" if number else "bold", usetex=False, **style | points)
    content = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a letter that the font lacks shows as a box
        figure.savefig(content, format=kind, dpi=dpi, facecolor="white")
    return content.getvalue()
