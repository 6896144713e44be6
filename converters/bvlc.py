"""A network as a prototxt that stock Caffe and OpenCV 4 read, and compute as we do."""

import logging
from collections.abc import Iterator, Sequence

from caffe_compat.converters.adapting import model_info
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.layers.base import Source
from caffe_compat.layers.pooling import Pooling
from caffe_compat.net import Net, Step
from caffe_compat.schema.messages import Message, copied, describe, pb
from caffe_compat.schema.text import net_text
from caffe_compat.schema.usage import describe_input

logger = logging.getLogger(__name__)

BVLC_TYPES = frozenset(
    """AbsVal Accuracy ArgMax BNLL BatchNorm BatchReindex Bias Clip Concat ContrastiveLoss Convolution Crop
    Deconvolution Dropout DummyData ELU Eltwise Embed EuclideanLoss Exp Filter Flatten HDF5Output HingeLoss Im2col
    InfogainLoss InnerProduct Input LRN LSTM LSTMUnit Log MVN MultinomialLogisticLoss PReLU Parameter Pooling Power
    Python RNN ReLU Reduction Reshape SPP Scale Sigmoid SigmoidCrossEntropyLoss Silence Slice Softmax SoftmaxWithLoss
    Split Swish TanH Threshold Tile""".split()  # noqa: SIM905
)
# The schema numbers the fields that BVLC lacks from here on, apart from a few that keep their fork's number.
_FIRST_FOREIGN_NUMBER = 149
_FOREIGN_FIELDS = ("bn_param", "class_weighting", "diag_val", "sample_weights_test")


def bvlc_text(net: Net, outputs: Sequence[str] = ()) -> str:
    """The layers in use, or those that `outputs` need, as a deploy file: every data layer becomes an Input."""
    steps = [step for step, _ in net.plan(outputs)] if outputs else net.steps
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
    if isinstance(step.layer, Source):
        used = {top: shape for top, shape in zip(step.tops, step.top_shapes, strict=True) if top in read}
        shapes = [{"dim": shape} for shape in used.values()]
        if used:
            yield pb.LayerParameter(name=layer.name, type="Input", top=used, input_param={"shape": shapes})
        return
    if layer.type == "AutoCrop":  # the network has worked out the offsets
        layer.type, layer.crop_param.axis = "Crop", 2
    if layer.convolution_param.weight_filler.type == "legacy_bilinear":  # the weights replace it anyway
        layer.convolution_param.weight_filler.type = "bilinear"
    if isinstance(step.layer, Pooling):
        yield from _rounding_up(layer, step.layer)
    elif layer.type == "MaxSelection":
        yield from _selection(layer, streams=step.bottom_shapes[0][1])
    else:
        yield layer


def _rounding_up(layer: Message, pooling: Pooling) -> Iterator[Message]:
    """Caffe 1.0 and OpenCV 4 know no `round_mode`, so ResNet's pooling becomes three layers with the same result."""
    window, (bottom,), name = pooling.window, layer.bottom, layer.name
    for field in ("ceil_mode", "round_mode"):
        layer.pooling_param.ClearField(field)
    kernel, stride, pad = window.kernel[0], window.stride[0], window.pad[0]
    square = all(len(set(sizes)) == 1 for sizes in (window.kernel, window.stride, window.pad))
    if pooling.ceil or set(window.stride) == {1}:
        yield layer
    elif square and pooling.method == "MAX" and not pooling.masked and kernel == 2 * pad + 1 and stride <= pad + 1:
        dense = {"kernel_size": kernel - stride + 1, "pad": pad}
        yield _layer(f"{name}_dense", "Pooling", [bottom], pooling_param=dense)
        yield _layer(f"{name}_cut", "Crop", [f"{name}_dense", bottom], crop_param={"axis": 2, "offset": [0]})
        yield _layer(
            name, "Pooling", [f"{name}_cut"], layer.top, pooling_param={"kernel_size": stride, "stride": stride}
        )
    else:
        logger.warning("%s rounds down, which needs a BVLC Caffe later than 1.0; OpenCV 4 cannot", describe(layer))
        layer.pooling_param.round_mode = layer.pooling_param.FLOOR
        yield layer


def _selection(layer: Message, streams: int) -> Iterator[Message]:
    name, (masks, *predictions) = layer.name, layer.bottom
    parts = [f"{name}_stream{number}" for number in range(streams)]
    yield _layer(f"{name}_streams", "Concat", predictions)
    products = [f"{name}_masked"] if streams > 1 else layer.top
    yield _layer(f"{name}_masked", "Eltwise", [masks, f"{name}_streams"], products, eltwise_param={"operation": "PROD"})
    if streams > 1:
        yield _layer(f"{name}_parts", "Slice", products, parts, slice_param={"slice_point": range(1, streams)})
        yield _layer(name, "Eltwise", parts, layer.top, eltwise_param={"operation": "MAX"})


def _layer(name: str, kind: str, bottoms: Sequence[str], tops: Sequence[str] = (), **blocks: object) -> Message:
    return pb.LayerParameter(name=name, type=kind, bottom=bottoms, top=tops or [name], **blocks)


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
