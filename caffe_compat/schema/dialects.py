"""Which fork a prototxt was written for, and the rewrite that gives each of its meanings a type of its own."""

from collections.abc import Collection

from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.schema.geometry import Alignment, read_window
from caffe_compat.schema.messages import Message, copied, describe

DIALECTS = ("bvlc", "hed", "segnet", "rcf")


def decide_dialect(net: Message, asked: str | None, weight_types: Collection[str] = ()) -> tuple[str, str]:
    """The dialect and the reason for it. `weight_types` are the layer types that the caffemodel lists."""
    for name, reason in ((asked, "it was asked for"), (net.model_info.dialect, "model_info says so")):
        if name:
            if name.lower() not in DIALECTS:
                raise CaffeCompatError(f"no dialect {name!r}; there are {listing(DIALECTS)}.{suggest(name, DIALECTS)}")
            return name.lower(), reason
    types = {layer.type for layer in net.layer}
    for layer in net.layer:
        if _is_segnets(layer):
            return "segnet", f"{describe(layer)} is the SegNet fork's"
    if {"AutoCrop", "ImageLabelmapData", "SigmoidCrossEntropyLoss"} <= types:
        return "rcf", "AutoCrop stands beside ImageLabelmapData and SigmoidCrossEntropyLoss"
    if "ImageLabelmapData" in types or "ImageLabelmapData" in weight_types:
        return "hed", f"ImageLabelmapData occurs in the {'prototxt' if 'ImageLabelmapData' in types else 'weights'}"
    if not any(map(_is_bare_crop, net.layer)):
        return "bvlc", "no layer has a second meaning in a fork"
    if padded := _overpadded_before_bare_crop(net):
        return "hed", f"a Crop without offsets follows {describe(padded)}, which pads by more than its kernel"
    if any(layer.type == "Crop" and layer.HasField("crop_param") for layer in net.layer):
        return "bvlc", "a Crop has a crop_param, which the HED fork lacks"
    return "bvlc", _why_aligning_is_moot(net)


def apply_dialect(net: Message, dialect: str) -> None:
    """Rewrite `net` in place, so that it means the same with no dialect."""
    for layer in net.layer:
        if dialect in ("hed", "rcf") and _is_bare_crop(layer):
            layer.type = "AutoCrop"
        elif dialect == "hed" and layer.type == "SigmoidCrossEntropyLoss":
            layer.type = "WeightedSigmoidCrossEntropyLoss"
            layer.ClearField("loss_param")  # it has no effect in the fork


def _is_bare_crop(layer: Message) -> bool:
    return bool(layer.type == "Crop" and not layer.HasField("crop_param"))


def _is_segnets(layer: Message) -> bool:
    return bool(
        layer.type in ("BN", "Upsample", "DenseImageData")
        or layer.loss_param.class_weighting
        or layer.loss_param.HasField("weight_by_label_freqs")
        or layer.dropout_param.HasField("sample_weights_test")
    )


def _overpadded_before_bare_crop(net: Message) -> Message | None:
    upstream: dict[str, Message] = {}
    for layer in net.layer:
        found = next((upstream[name] for name in layer.bottom if name in upstream), None)
        if found is not None and _is_bare_crop(layer):
            return found
        if found is None and layer.type == "Convolution" and _is_overpadded(layer):
            found = layer
        if found is not None:
            upstream |= dict.fromkeys(layer.top, found)
    return None


def _is_overpadded(layer: Message) -> bool:
    try:
        window = read_window(layer.convolution_param)
    except CaffeCompatError:
        return False  # not two-dimensional; a real fault is the layer's to report
    return any(pad > extent for pad, extent in zip(window.pad, window.extent, strict=True))


def _why_aligning_is_moot(net: Message) -> str:
    """Why the HED fork's reading of Crop can be ruled out. If it cannot, only the user can decide."""
    alignment, shifted = Alignment(), []
    for layer in map(copied, net.layer):
        if _is_bare_crop(layer):
            try:
                layer.crop_param.offset.extend(alignment.offsets(layer))
            except CaffeCompatError:
                return f"{describe(layer)} could not be aligned as the HED fork would"
            if any(layer.crop_param.offset):
                shifted.append(layer)
        alignment.add(layer)
    if shifted:
        raise CaffeCompatError(
            f"{describe(shifted[0])}: BVLC Caffe crops here at offset (0, 0) and the HED fork at "
            f"{tuple(shifted[0].crop_param.offset)}, and nothing in the file says which is meant. "
            "Choose with --dialect bvlc or --dialect hed"
        )
    return "every Crop has offset 0 in the HED fork too"
