"""Old syntax to current: V0 and V1 layers, top-level inputs, and transforms inside data settings."""

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.messages import Message, describe, enum_name, pb
from caffe_compat.schema.templates import wire_frame
from caffe_compat.schema.v0 import upgrade_v0

# V1 types whose current name is not simply theirs in CamelCase.
_V1_TYPES = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}


def upgrade_syntax(net: Message) -> None:
    """Rewrite `net` in place, so that it has only current `layer` entries."""
    if net.layers and net.layer:
        raise CaffeCompatError("the old `layers` and the current `layer` cannot be mixed in one file")
    net.layer.extend(_from_v1(old) for old in upgrade_v0(net.layers))
    net.ClearField("layers")
    _inputs_to_layer(net)
    wire_frame(net)
    for layer in net.layer:
        _gather_transform(layer)


def _from_v1(old: Message) -> Message:
    # A fork's own type is no value of our enum.
    foreign = [each.text.partition(":")[2].strip() for each in old.unknown_field if _is_type(each)]
    kind = foreign[0] if foreign else enum_name(old, "type")
    layer = pb.LayerParameter(type=_V1_TYPES.get(kind, kind.title().replace("_", "")))
    specs = {"param": "name", "blob_share_mode": "share_mode", "blobs_lr": "lr_mult", "weight_decay": "decay_mult"}
    for field, value in old.ListFields():
        if field.name in specs:
            for index, item in enumerate(value):
                spec = layer.param[index] if index < len(layer.param) else layer.param.add()
                setattr(spec, specs[field.name], item)
        elif field.name == "unknown_field":
            layer.unknown_field.extend(each for each in value if not _is_type(each))
        elif field.name != "type":
            layer.MergeFrom(pb.LayerParameter(**{field.name: value}))
    return layer


def _is_type(unknown: Message) -> bool:
    return bool(unknown.name == "type" and not unknown.place)


def _inputs_to_layer(net: Message) -> None:
    dims = list(net.input_dim)
    shapes = [*net.input_shape, *(pb.BlobShape(dim=dims[start : start + 4]) for start in range(0, len(dims), 4))]
    if len(dims) % 4 or len(shapes) not in (0, len(net.input)):
        raise CaffeCompatError("each `input` needs either one `input_shape` or four `input_dim` lines")
    if net.input:
        net.layer.insert(0, pb.LayerParameter(name="input", type="Input", top=net.input, input_param={"shape": shapes}))
    for name in ("input", "input_dim", "input_shape"):
        net.ClearField(name)


def _gather_transform(layer: Message) -> None:
    for block in (layer.data_param, layer.image_data_param, layer.window_data_param):
        for name in ("scale", "mean_file", "crop_size", "mirror"):
            if block.HasField(name):
                if layer.transform_param.HasField(name):
                    raise CaffeCompatError(f"{describe(layer)}: {name} is set twice; keep the one in transform_param")
                setattr(layer.transform_param, name, getattr(block, name))
                block.ClearField(name)
