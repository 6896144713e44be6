"""Caffe's first syntax, `layers { layer { ... } }`, to V1. There one flat block held the settings of every type."""

from collections.abc import Iterable

from caffe_compat.errors import CaffeCompatError, suggest
from caffe_compat.schema.messages import Message, copied, pb

_TRANSFORM = "scale meanfile cropsize mirror"
# For each V0 type: the V1 type, its settings block, and the V0 fields that go there.
_TYPES = {
    "conv": (
        "CONVOLUTION",
        "convolution_param",
        "num_output biasterm weight_filler bias_filler pad kernelsize group stride",
    ),
    "innerproduct": ("INNER_PRODUCT", "inner_product_param", "num_output biasterm weight_filler bias_filler"),
    "pool": ("POOLING", "pooling_param", "pad kernelsize stride pool"),
    "im2col": ("IM2COL", "convolution_param", "pad kernelsize stride"),
    "dropout": ("DROPOUT", "dropout_param", "dropout_ratio"),
    "lrn": ("LRN", "lrn_param", "local_size alpha beta k"),
    "concat": ("CONCAT", "concat_param", "concat_dim"),
    "data": ("DATA", "data_param", f"source batchsize rand_skip {_TRANSFORM}"),
    "hdf5_data": ("HDF5_DATA", "hdf5_data_param", "source batchsize"),
    "images": (
        "IMAGE_DATA",
        "image_data_param",
        f"source batchsize rand_skip shuffle_images new_height new_width {_TRANSFORM}",
    ),
    "window_data": (
        "WINDOW_DATA",
        "window_data_param",
        f"source batchsize {_TRANSFORM} "
        "det_fg_threshold det_bg_threshold det_fg_fraction det_context_pad det_crop_mode",
    ),
    "infogain_loss": ("INFOGAIN_LOSS", "infogain_loss_param", "source"),
} | {
    name: (name.upper(), "", "")
    for name in (
        *("accuracy", "bnll", "euclidean_loss", "flatten", "hdf5_output", "multinomial_logistic_loss"),
        *("relu", "sigmoid", "softmax", "softmax_loss", "split", "tanh"),
    )
}
_RENAMED = {
    "batchsize": "batch_size",
    "biasterm": "bias_term",
    "cropsize": "crop_size",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "shuffle_images": "shuffle",
}
_UNCHANGED = ("name", "blobs", "blobs_lr", "weight_decay", "hdf5_output_param")


def upgrade_v0(layers: Iterable[Message]) -> list[Message]:
    """V1 copies of `layers`. A `padding` layer becomes the `pad` of the layers that read it."""
    upgraded: list[Message] = []
    paddings: dict[str, Message] = {}
    for entry in map(copied, layers):
        if entry.layer.type == "padding" and len(entry.bottom) == len(entry.top) == 1:
            paddings[entry.top[0]] = entry
            continue
        for padding in [paddings[name] for name in entry.bottom if name in paddings]:
            if entry.layer.type not in ("conv", "pool") or len(entry.bottom) != 1:
                raise _fault(entry, "only a conv or pool layer can follow a padding layer")
            entry.layer.pad, entry.bottom[0] = padding.layer.pad, padding.bottom[0]
        for name in entry.top:
            paddings.pop(name, None)
        if entry.HasField("layer"):
            _flatten(entry)
        upgraded.append(entry)
    return upgraded


def _flatten(entry: Message) -> None:
    old = entry.layer
    if old.type not in _TYPES:
        raise _fault(entry, f"the V0 syntax has no such type.{suggest(old.type, _TYPES)}")
    kind, block, names = _TYPES[old.type]
    fields: dict[str, object] = {"type": kind}
    settings = {}
    for field, value in old.ListFields():
        if field.name in _UNCHANGED:
            fields[field.name] = value
        elif field.name in names.split():
            repeats = block == "convolution_param" and field.name in ("pad", "kernelsize", "stride")
            settings[_RENAMED.get(field.name, field.name.removeprefix("det_"))] = [value] if repeats else value
        elif field.name != "type":
            raise _fault(entry, f"{field.name} does not apply to this type")
    entry.MergeFrom(pb.V1LayerParameter(**fields, **({block: settings} if settings else {})))
    entry.ClearField("layer")


def _fault(entry: Message, cause: str) -> CaffeCompatError:
    return CaffeCompatError(f"line {entry.source_line}: layer {entry.layer.name!r} ({entry.layer.type}): {cause}")
