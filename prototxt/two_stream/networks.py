"""The networks of Almawi's thesis (2018): HED on a frame, HED on its flow, and a decoder that fuses the two."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from caffe_compat.prototxt.blocks import HED_MEAN, conv, relu, vgg16
from caffe_compat.prototxt.draft import Draft

DYNAMIC = "flow_"
"""What the dynamic stream's layer names start with in a fusion network."""
STREAM_LAYERS = ("conv*", "score-dsn*", "new-score-weighting")
THESIS_AUGMENTATION = {
    "flip": True,
    "rotate": 17,
    "scale": {"min": 0.9, "max": 1.5},
    "translate": 0.2,
    "one_geometric": True,
    "noise": {"min": 0, "max": 0.04},
    "brightness": 0.2,
    "contrast": {"min": -0.8, "max": 0.4},
    "gamma": {"min": 0.7, "max": 1.5},
    "color": {"min": 0.5, "max": 2},
}
LIGHT_AUGMENTATION = {
    "flip": True,
    "brightness": 0.04,
    "contrast": {"min": -0.4, "max": 0.2},
    "gamma": {"min": 0.7, "max": 1.4},
    "color": {"min": 0.75, "max": 1.3},
    "saturation": {"min": 0.3, "max": 1.3},
    "photometric_share": 0.8,
}
SOFT_LINES = {"consensus": 0, "spread": 1.3}
FLOW_LEVELS = [0.5, 0.7, 1, 1.4]
PICTURE_SCALE, FLOW_SCALE = 1 / 64, 1 / 4
"""Of the inputs of a network that is not `like_hed`."""
PRIOR_LOGIT = -3.5
"""About the share of the pixels that soft lines cover."""
_ROLES = {"data": ("IMAGE", 3), "flow": ("FLOW", 2), "rgbflow": ("COLOR_FLOW", 3)}
_DEPLOYED = {"phase": "TEST", "not_stage": ["val"]}
_NOT_RESIDUAL = ["vanilla", "selection"]
_STAGES = "Stages: `objects` for object boundaries in place of motion boundaries; `val` for a solver's tests"


@dataclass(frozen=True)
class Build:
    """How a network differs from the thesis's."""

    width: float = 1
    """Multiplies VGG-16's channels."""
    like_hed: bool = True
    """Keeps the pad, input range and rates that HED's weights need."""
    balanced: bool = True
    """HED's class-balanced loss. Otherwise plain cross-entropy on soft lines."""
    pad_flow: bool = True
    """Zeros around raw flow look like a boundary. Without them, the second convolution pads for both."""
    light_augmentation: bool = False
    """Flips and mild changes of colour, in place of the thesis's augmentation."""

    @property
    def widths(self) -> list[int]:
        return [max(2, round(channels * self.width)) for channels in (64, 128, 256, 512, 512)]

    def rates(self, lr_mult: float) -> dict[str, Any]:
        return {"param": [{"lr_mult": lr_mult}] * 2} if self.like_hed else {}

    def scoring(self, lr_mult: float, bias: float = 0) -> dict[str, Any]:
        """For a layer that scores features. Under the plain loss, a start near zero makes the features blow up."""
        start = {"weight_filler": {"type": "xavier"}} | ({"bias_filler": {"value": bias}} if bias else {})
        return ({} if self.balanced else start) | self.rates(lr_mult)

    def input_info(self, name: str) -> dict[str, Any]:
        info: dict[str, Any] = {"name": name, "role": _ROLES[name][0]} | ({} if name == "flow" else {"mean": HED_MEAN})
        return info if self.like_hed else info | {"scale": [FLOW_SCALE if name == "flow" else PICTURE_SCALE]}


FULL = Build()


def narrow_build(width: float) -> Build:
    """The settings with which a narrow network learns in minutes."""
    return Build(width, like_hed=False, balanced=False, pad_flow=False, light_augmentation=True)


class _Draft(Draft):
    """Starts filters as the thesis does. Under `tie`, layers that differ only in that prefix share their weights."""

    xavier = False
    tie: str | None = None

    def add(self, name: str, kind: str, *bottoms: str, top: str | Sequence[str] | None = None, **settings: Any) -> str:
        if self.xavier and settings.get("weight_filler") == {"type": "msra"}:
            settings["weight_filler"] = {"type": "xavier"}
        if self.tie is not None and kind == "Convolution":
            params = zip(settings.get("param", [{}, {}]), "wb", strict=True)
            settings["param"] = [{"name": f"{name.removeprefix(self.tie)}_{blob}", **rest} for rest, blob in params]
        return super().add(name, kind, *bottoms, top=top, **settings)


def _start(name: str, comment: str, inputs: Sequence[str], build: Build) -> _Draft:
    info = {"description": name, "input": [build.input_info(each) for each in inputs], "output": "boundaries"}
    net = _Draft(name, comment, model_info=info)
    net.xavier = build.like_hed
    net.note()
    shapes = [{"dim": [1, _ROLES[each][1], 436, 1024]} for each in inputs]
    net.add("inputs", "Input", top=inputs, shape=shapes, include=_DEPLOYED)
    augmentation = LIGHT_AUGMENTATION if build.light_augmentation else THESIS_AUGMENTATION
    for rule, label, place in (
        ("not_stage", "MOTION_BOUNDARIES", {"source": "MPI-Sintel", "split": "clean"}),
        ("stage", "OBJECT_BOUNDARIES", {"source": "VSB100"}),
    ):
        data = {**place, "label": [label], "hold_out": 0.1}
        if not build.balanced:
            data |= SOFT_LINES | {"flow_level": FLOW_LEVELS}
        net.add(
            "train_scenes",
            "SceneData",
            top=[*inputs, "label"],
            include={"phase": "TRAIN", rule: ["objects"]},
            scene_data_param=data | {"batch_size": 10},
            augment_param={"crop_size": 320, **augmentation},
        )
        tested: dict[str, Any] = {"phase": "TEST", "stage": ["val"], "not_stage": []}
        tested[rule] = [*tested[rule], "objects"]
        net.add("val_scenes", "SceneData", top=[*inputs, "label"], include=tested, scene_data_param=data)
    return net


def _score(net: Draft, name: str, bottom: str, outputs: int = 1, **settings: Any) -> str:
    return conv(net, name, bottom, outputs, 1, **{"weight_filler": {"type": "gaussian", "std": 0.001}} | settings)


def _enlarged(
    net: Draft, name: str, bottom: str, factor: int, like: str, channels: int = 1, upsampler: str = "", **rules: Any
) -> str:
    """Bilinear interpolation, cut to line up with `like`."""
    if factor > 1:
        fixed: dict[str, Any] = {"weight_filler": {"type": "bilinear"}, "param": [{"lr_mult": 0}] * 2}
        size: dict[str, Any] = {"num_output": channels, "kernel_size": 2 * factor, "stride": factor}
        size |= {"group": channels} if channels > 1 else {}
        bottom = net.add(upsampler or f"{name}_whole", "Deconvolution", bottom, **size, **fixed, **rules)
    return net.add(name, "AutoCrop", bottom, like, **rules)


def _hed(net: Draft, bottom: str, prefix: str, build: Build, raw_flow: bool) -> tuple[list[str], list[str], str]:
    """Each stage's features, the side outputs and their fusion, under the layer names of HED's caffemodel."""
    first, second = (0, 2) if raw_flow and not build.pad_flow else (35 if build.like_hed else 1, 1)
    features = vgg16(net, bottom, build.widths, prefix=prefix, first_pad=first, second_pad=second)
    net.note("Side outputs and their weighted sum")
    sides = []
    for number, stage in enumerate(features, 1):
        score = _score(net, f"{prefix}score-dsn{number}", stage, **build.scoring(0.1, PRIOR_LOGIT))
        factor, name = 2 ** (number - 1), f"{prefix}upscore-dsn{number}"
        sides.append(_enlarged(net, name, score, factor, bottom, upsampler=f"{prefix}upsample_{factor}"))
    stacked, evenly = net.add(f"{prefix}concat", "Concat", *sides), {"type": "constant", "value": 0.2}
    return (
        features,
        sides,
        _score(net, f"{prefix}new-score-weighting", stacked, weight_filler=evenly, **build.rates(0.01)),
    )


def add_loss(net: Draft, name: str, logits: str, build: Build, **settings: Any) -> None:
    if build.balanced:
        net.add(name, "WeightedSigmoidCrossEntropyLoss", logits, "label", **settings)
    else:
        mean = {"ignore_label": 255, "normalization": "VALID"}
        net.add(name, "SigmoidCrossEntropyLoss", logits, "label", loss_param=mean, **settings)


def _finish(net: Draft, logits: str, build: Build) -> Draft:
    net.note("The result")
    add_loss(net, "loss", logits, build, exclude=_DEPLOYED)
    net.add("boundaries", "Sigmoid", logits, include=_DEPLOYED)
    return net


def stream(source: str, build: Build = FULL) -> Draft:
    """HED on one of `data` (the frame), `flow` and `rgbflow`."""
    name = "Spatial stream" if source == "data" else f"Dynamic stream on {source}"
    net = _start(name, f"{_STAGES}.", [source], build)
    _, sides, fused = _hed(net, source, "", build, source == "flow")
    net.note("The solver's graduated_dsn fades these out.")
    for number, side in enumerate(sides, 1):
        add_loss(net, f"side_loss{number}", side, build, exclude=_DEPLOYED)
    return _finish(net, fused, build)


def _decoder(net: Draft, spatial: Sequence[str], dynamic: Sequence[str], prefix: str, build: Build) -> list[str]:
    """Its features, coarsest first."""
    levels: list[str] = []
    for level in (5, 4, 3, 2, 1):
        net.note(f"Decoder, level {level}")
        name, bottoms = f"{prefix}decoder{level}", [spatial[level - 1], dynamic[level - 1]]
        if levels:
            bottoms.append(_enlarged(net, f"{name}_coarse", levels[-1], 2, bottoms[0], build.widths[level]))
        levels.append(relu(net, conv(net, name, net.add(f"{name}_input", "Concat", *bottoms), build.widths[level - 1])))
    return levels


def _decoded(net: Draft, frame: str, flow: str, prefix: str, build: Build) -> tuple[str, list[str], list[str]]:
    """The decoder's last features at the frame's size, the streams' own logits, and the decoder's levels."""
    net.note("THE SPATIAL STREAM")
    spatial, _, static = _hed(net, frame, prefix, build, False)
    net.note("THE DYNAMIC STREAM")
    dynamic, _, moving = _hed(net, flow, prefix + DYNAMIC, build, flow == f"{prefix}flow")
    levels = _decoder(net, spatial, dynamic, prefix, build)
    return _enlarged(net, f"{prefix}decoder", levels[-1], 1, frame), [static, moving], levels


def residual_fusion(net: Draft, build: Build) -> tuple[str, list[str]]:
    """Adds motion boundaries from `data` and `flow`, with no stages. Gives the logits, and the streams' own."""
    last, streams, _ = _decoded(net, "data", "flow", "", build)
    net.note("Residual fusion: the decoder corrects the dynamic stream's logits.")
    residual = _score(net, "residual_motion", last, **build.scoring(0.1))
    return net.add("correct_motion", "Eltwise", streams[1], residual, top="logits"), streams


def _fused(net: Draft, frame: str, flow: str, prefix: str, build: Build) -> tuple[str, list[str], list[str]]:
    """The logits, the streams' own logits, and the decoder's features."""
    last, (static, moving), levels = _decoded(net, frame, flow, prefix, build)
    logits = f"{prefix}logits"

    # Each fusion's weights have a name of their own, so they cannot be run under the wrong stage.
    net.note("Vanilla fusion: the decoder predicts the boundaries.")
    _score(net, f"{prefix}vanilla", last, top=logits, include={"stage": ["vanilla"]}, **build.scoring(0.1, PRIOR_LOGIT))
    net.note("Selection fusion: the decoder masks each stream's logits, and the larger product wins.")
    rule: dict[str, Any] = {"include": {"stage": ["selection"]}}
    masks = _score(net, f"{prefix}selection", last, 2, bias_filler={"value": 1}, **rule, **build.scoring(0.01))
    net.add(f"{prefix}select", "MaxSelection", masks, static, moving, top=logits, **rule)
    net.note("Residual fusion: the decoder corrects the logits of the stream whose task this is.")
    for task, own, stages in (
        ("motion", moving, {"not_stage": [*_NOT_RESIDUAL, "objects"]}),
        ("objects", static, {"stage": ["objects"], "not_stage": _NOT_RESIDUAL}),
    ):
        residual = _score(net, f"{prefix}residual_{task}", last, include=stages, **build.scoring(0.1))
        net.add(f"{prefix}correct_{task}", "Eltwise", own, residual, top=logits, include=stages)
    return logits, [static, moving], levels


def fusion(encoding: str, build: Build = FULL, shrinks: Sequence[int] = ()) -> Draft:
    """Both streams and the decoder. Each of `shrinks` adds a copy with the same weights on smaller inputs."""
    name = f"{'Multi-scale two' if shrinks else 'Two'}-stream fusion on {encoding}"
    choices = "`vanilla` or `selection` in place of residual fusion; `sides` for side outputs in the decoder"
    net = _start(name, f"{_STAGES}; {choices}.", ["data", encoding], build)
    net.tie = "" if shrinks else None
    logits, streams, levels = _fused(net, "data", encoding, "", build)
    scales, unused = [logits], list(streams)
    for factor in shrinks:
        net.note(f"THE SAME AT 1/{factor} OF THE SIZE")
        net.tie = prefix = f"shrunk{factor}_"
        frame, flow = (
            net.add(prefix + each, "Pooling", each, pool="AVE", kernel_size=factor, stride=factor)
            for each in ("data", encoding)
        )
        if encoding == "flow":
            net.add(f"{flow}_shortened", "Power", flow, top=flow, scale=1 / factor)
        small, small_streams, _ = _fused(net, frame, flow, prefix, build)
        scales.append(_enlarged(net, f"{prefix}enlarged", small, factor, "data"))
        unused += small_streams
    net.tie = None
    if shrinks:
        net.note("The weighted sum of the scales")
        stacked, evenly = net.add("scales", "Concat", *scales), {"type": "constant", "value": 1 / len(scales)}
        logits = _score(net, "scale_weighting", stacked, weight_filler=evenly, **build.rates(0.01))

    net.note("Side outputs in the decoder")
    rule = {"phase": "TRAIN", "stage": ["sides"]}
    for level, features in zip((5, 4, 3, 2), levels, strict=False):
        score = _score(net, f"decoder{level}_score", features, include=rule, **build.scoring(0.1, PRIOR_LOGIT))
        side = _enlarged(net, f"decoder{level}_side", score, 2 ** (level - 1), "data", include=rule)
        add_loss(net, f"side_loss{level}", side, build, include=rule)
    net.note("Each stream's own answer, for --blob")
    for kind, own in zip(("spatial", "dynamic"), streams, strict=True):
        net.add(kind, "Sigmoid", own, include=_DEPLOYED)
    net.add("unused", "Silence", *unused, top=[])
    return _finish(net, logits, build)


def network_files(build: Build = FULL) -> dict[str, object]:
    """The three streams and the two fusions, by file name."""
    files: dict[str, object] = {"spatial.prototxt": stream("data", build)}
    for encoding in ("flow", "rgbflow"):
        files[f"dynamic_{encoding}.prototxt"] = stream(encoding, build)
        files[f"fusion_{encoding}.prototxt"] = fusion(encoding, build)
    return files
