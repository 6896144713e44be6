"""A network as a prototxt that stock Caffe and OpenCV 4 read, and compute as we do."""

from collections.abc import Iterator, Sequence

from caffe_compat.converters.weights.adapting import model_info
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.net import Net, Step
from caffe_compat.schema.messages import Message, copied, describe, pb
from caffe_compat.schema.spellings import BVLC_TYPES
from caffe_compat.schema.text import net_text
from caffe_compat.schema.usage import describe_input

# The schema numbers the fields that BVLC lacks from here on, apart from a few that keep their fork's number.
_FIRST_FOREIGN_NUMBER = 149
_FOREIGN_FIELDS = ("bn_param", "class_weighting", "diag_val", "sample_weights_test")


def bvlc_text(net: Net, outputs: Sequence[str] = ()) -> str:
    """The layers in use, or those that `outputs` need, as a deploy file: every data layer becomes an Input."""
    steps = [step for step, _ in net.plan(outputs or net.outputs)] if outputs or net.pruned else net.steps
    read = {name for step in steps for name in step.bottoms}
    layers = [layer for step in steps for layer in _stock_layers(step, read)]
    foreign = [f"{describe(layer)}{why}" for layer in layers if (why := _why_foreign(layer)) is not None]
    if foreign:
        raise CaffeCompatError(
            f"{net.definition.origin}: BVLC Caffe has no equivalent of {listing(foreign, 3)}. "
            "Stop before it with --blob, or export to .onnx"
        )
    _make_names_unique(layers, net)
    name = net.definition.proto.name
    proto = pb.NetParameter(name=name or None, force_backward=net.definition.proto.force_backward or None, layer=layers)
    usage = [f"# Input {each.name!r}: {describe_input(each).splitlines()[0]}" for each in model_info(net).input]
    return "".join(f"{line}\n" for line in usage) + net_text(proto)


def _stock_layers(step: Step, read: set[str]) -> Iterator[Message]:
    layer = copied(step.layer.spec)
    for name in ("include", "exclude", "phase"):
        layer.ClearField(name)
    if step.is_input:
        used = {top: shape for top, shape in zip(step.tops, step.top_shapes, strict=True) if top in read}
        shapes = [{"dim": shape} for shape in used.values()]
        if used:
            yield pb.LayerParameter(name=layer.name, type="Input", top=used, input_param={"shape": shapes})
        return
    yield from step.layer.as_bvlc(layer, step.bottom_shapes)


def _why_foreign(layer: Message) -> str | None:
    if layer.type not in BVLC_TYPES:
        return ""
    fields = list(_foreign_fields(layer))
    return f" with {listing(fields)}" if fields else None


def _foreign_fields(message: Message) -> Iterator[str]:
    for field, value in message.ListFields():
        if field.name != "source_line" and (field.number >= _FIRST_FOREIGN_NUMBER or field.name in _FOREIGN_FIELDS):
            yield field.name
        elif field.message_type:
            for block in value if hasattr(value, "extend") else [value]:
                yield from _foreign_fields(block)


def _make_names_unique(layers: list[Message], net: Net) -> None:
    """OpenCV needs that. Layers with weights keep their names, by which the weights are found."""
    weighted = {(step.layer.spec.name, step.tops) for step in net.steps if step.layer.blobs}
    taken = {name for name, _ in weighted}
    for layer in layers:
        if (layer.name, tuple(layer.top)) not in weighted:
            name, number = layer.name, 1
            while layer.name in taken:
                number += 1
                layer.name = f"{name}_{number}"
            taken.add(layer.name)
