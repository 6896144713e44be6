"""Which fork a prototxt was written for, and the rewrite that gives each of its meanings a type of its own."""

import re
from collections.abc import Collection

from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.schema.geometry import INPUT_GRIDS, Grids, aligning_offsets, grids_through, read_window
from caffe_compat.schema.messages import Message, describe, pb

DIALECTS = ("bvlc", "hed", "segnet", "rcf")
HED_FORKS = ("hed", "rcf")
RCF_NEGATIVE_WEIGHT = 1.1
_NOT_IN_HED_FORK = ("CropCenter", "Downsample", "Interp", "Resample", "Upsample")
_ENET_SETTINGS = (("phase", r"(\w+)"), ("p", r"(0?\.\d{1,12}|0)(?![\w.])"))


def decide_dialect(net: Message, asked: str | None, weight_types: Collection[str] = ()) -> tuple[str, str]:
    """The dialect and the reason for it. `weight_types` are the layer types that the caffemodel lists."""
    for name, reason in ((asked, "it was asked for"), (net.model_info.dialect, "model_info says so")):
        if name:
            if name.lower() not in DIALECTS:
                raise CaffeCompatError(f"no dialect {name!r}; there are {listing(DIALECTS)}.{suggest(name, DIALECTS)}")
            return name.lower(), reason
    if fork := evident_fork(net, weight_types):
        return fork
    if not any(map(_is_bare_crop, net.layer)):
        return "bvlc", "no layer has a second meaning in a fork"
    if any(layer.type == "Crop" and layer.HasField("crop_param") for layer in net.layer):
        return "bvlc", "a Crop has a crop_param, which the HED fork lacks"
    return "bvlc", _why_aligning_is_moot(net)


def evident_fork(net: Message, weight_types: Collection[str] = ()) -> tuple[str, str] | None:
    """The fork that the layers themselves show, if any, and the reason for it."""
    types = {layer.type for layer in net.layer}
    for layer in net.layer:
        if _is_segnets(layer):
            return "segnet", f"{describe(layer)} is the SegNet fork's"
    if {"AutoCrop", "ImageLabelmapData", "SigmoidCrossEntropyLoss"} <= types:
        return "rcf", "AutoCrop stands beside ImageLabelmapData and SigmoidCrossEntropyLoss"
    if "ImageLabelmapData" in types or "ImageLabelmapData" in weight_types:
        return "hed", f"ImageLabelmapData occurs in the {'prototxt' if 'ImageLabelmapData' in types else 'weights'}"
    if padded := _overpadded_before_bare_crop(net):
        return "hed", f"a Crop without offsets follows {describe(padded)}, which pads by more than its kernel"
    return None


def apply_dialect(net: Message, dialect: str) -> None:
    """Rewrite `net` in place, so that it means the same with no dialect."""
    for layer in net.layer:
        if _is_pspnets(layer):
            layer.type = "PSPNetBN"
        elif dialect in HED_FORKS and _is_bare_crop(layer):
            layer.type = "AutoCrop"
        elif dialect in HED_FORKS and layer.type == "SigmoidCrossEntropyLoss":
            layer.type = "WeightedSigmoidCrossEntropyLoss"
            layer.ClearField("loss_param")  # it has no effect in either fork
            if dialect == "rcf":
                layer.loss_param.negative_weight = RCF_NEGATIVE_WEIGHT
        elif dialect == "segnet" and _is_enets_dropout(layer):
            _replace_enets_dropout(layer)
        elif dialect != "bvlc":
            _restore_old_corners(layer, dialect)


def _restore_old_corners(layer: Message, dialect: str) -> None:
    """The forks left BVLC Caffe before these were changed."""
    if layer.type == "Accuracy" and dialect == "segnet":
        layer.type = "SegNetAccuracy"
    elif layer.type in ("Accuracy", "InfogainLoss") or (layer.type == "ArgMax" and dialect == "hed"):
        layer.type = f"Legacy{layer.type}"
    settings = layer.convolution_param
    if settings.weight_filler.type == "bilinear" and [*settings.kernel_size, settings.kernel_w][0] % 4 in (2, 3):
        settings.weight_filler.type = "legacy_bilinear"


def _is_pspnets(layer: Message) -> bool:
    """Its BN has other fields than SegNet's, and four blobs for two."""
    fields = {field.name for field, _ in layer.bn_param.ListFields()}
    segnets = fields & {"bn_mode", "scale_filler", "shift_filler"}
    if layer.type == "BN" and segnets and fields - segnets:
        mixed = f"{listing(sorted(segnets))} of the SegNet fork with {listing(sorted(fields - segnets))} of PSPNet's"
        raise CaffeCompatError(f"{describe(layer)}: bn_param mixes {mixed}")
    return bool(layer.type == "BN" and not segnets and (fields or len(layer.param) == 4))


def _is_enets_dropout(layer: Message) -> bool:
    source = layer.python_param
    return bool(layer.type == "Python" and (source.module, source.layer) == ("spatial_dropout", "SpatialDropoutLayer"))


def _replace_enets_dropout(layer: Message) -> None:
    """The one Python layer that is part of its fork. It takes its phase from `param_str`, and scales in both."""
    text = layer.python_param.param_str
    phase, ratio = (re.search(rf"""['"]{name}['"]\s*:\s*['"]?{value}""", text) for name, value in _ENET_SETTINGS)
    if not phase or not ratio:
        raise CaffeCompatError(f"{describe(layer)}: param_str needs a 'phase', and a 'p' from 0 to below 1")
    layer.ClearField("python_param")
    if phase[1] == "TRAIN":
        layer.type, layer.phase, layer.dropout_param.dropout_ratio = "SpatialDropout", pb.TRAIN, float(ratio[1])
    else:
        layer.type, layer.power_param.scale = "Power", 1 / (1 - float(ratio[1]))


def _is_bare_crop(layer: Message) -> bool:
    return bool(layer.type == "Crop" and not layer.HasField("crop_param"))


def _is_segnets(layer: Message) -> bool:
    return bool(
        (layer.type == "BN" and not _is_pspnets(layer))
        or (layer.type == "Upsample" and len(layer.bottom) == 2)
        or layer.type == "DenseImageData"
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
    return any(pad > extent for pad, extent in zip(window.before, window.extent, strict=True))


def _why_aligning_is_moot(net: Message) -> str:
    """Why the HED fork's reading of Crop can be ruled out. If it cannot, only the user can decide."""
    grids: dict[str, Grids] = {}
    shifted = []
    for layer in net.layer:
        bottoms = [grids.get(name) for name in layer.bottom]
        if _is_bare_crop(layer):
            try:
                offsets = aligning_offsets(*(*bottoms, None, None)[:2])
            except CaffeCompatError:
                return f"{describe(layer)} could not be aligned as the HED fork would"
            shifted += [(layer, offsets)] * any(offsets)
        grids |= dict.fromkeys(layer.top, _grids_in_hed_fork(layer, bottoms))
    if shifted:
        raise CaffeCompatError(
            f"{describe(shifted[0][0])}: BVLC Caffe crops here at offset (0, 0) and the HED fork at "
            f"{shifted[0][1]}, and nothing in the file says which is meant. "
            "Choose with --dialect bvlc or --dialect hed"
        )
    return "every Crop has offset 0 in the HED fork too"


def _grids_in_hed_fork(layer: Message, bottoms: list[Grids]) -> Grids:
    """That fork follows pixels through windows and crops. It has none of the layers that resize in other ways."""
    if not bottoms or layer.type == "Crop":
        return bottoms[-1] if bottoms else INPUT_GRIDS
    if layer.type not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        return None if layer.type in _NOT_IN_HED_FORK else bottoms[0]
    try:
        window = read_window(layer.pooling_param if layer.type == "Pooling" else layer.convolution_param)
    except CaffeCompatError:
        return None  # global or not two-dimensional; a real fault is the layer's to report
    reach = window.transposed_reach if layer.type == "Deconvolution" else window.reach
    return grids_through(bottoms[0], (reach(0), reach(1)))
