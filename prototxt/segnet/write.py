"""Writes the segmentation networks. Each takes RGB, and with a stage one of the extra inputs of Huang et al."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from caffe_compat.converters.weights.trunk_names import VGG16_CONVOLUTIONS
from caffe_compat.prototxt import blocks
from caffe_compat.prototxt.draft import Draft, message_text
from caffe_compat.schema.messages import pb

# In the order of their numbers, with the data set's own colours. The next number is void.
CAMVID = {
    "sky": "#808080",
    "building": "#800000",
    "pole": "#c0c080",
    "road": "#804080",
    "sidewalk": "#0000c0",
    "tree": "#808000",
    "sign": "#c08080",
    "fence": "#404080",
    "car": "#400080",
    "pedestrian": "#404000",
    "bicyclist": "#0080c0",
}
VOID = len(CAMVID)
# By stage and blob name: the role, the channels, and a scale that gives about the spread of the colours.
EXTRAS = {"edges": ("THREE_EDGES", 3, 4), "flow": ("FLOW", 2, 0.05), "motion": ("MOTION_BOUNDARY", 1, 4)}
NARROW_WIDTHS = (16, 32, 64, 128)

_STAGES_NOTE = (
    "With no stage it takes RGB. The stage `edges`, `flow` or `motion` adds the edge maps of three neighbouring "
    "frames, optical flow, or a motion-boundary map."
)
_WITHOUT_EXTRAS: dict[str, Any] = {"exclude": [{"stage": stage} for stage in EXTRAS]}


def _normalised(net: Draft, name: str, bottom: str, width: int, learning: bool, kernel: int = 3, **more: Any) -> str:
    blocks.conv(net, name, bottom, width, kernel, **more)
    mode: dict[str, Any] = {} if learning else {"bn_mode": "INFERENCE"}
    rates = {"param": [{}, {"decay_mult": 0}]} if learning else {}
    return net.add(f"{name}_bn", "BN", name, top=name, scale_filler={"value": 1}, **mode | rates)


def _pooled(net: Draft, stage: int, bottom: str) -> str:
    tops = [f"pool{stage}", f"pool{stage}_mask"]
    return net.add(tops[0], "Pooling", bottom, top=tops, pool="MAX", kernel_size=2, stride=2)


def _unpooled(net: Draft, stage: int, bottom: str) -> str:
    net.note(f"Decoder {stage}")
    return net.add(f"upsample{stage}", "Upsample", bottom, f"pool{stage}_mask")


def segnet(net: Draft, blob: str, learning: bool, widths: Sequence[int] = (64, 128, 256, 512, 512), **more: Any) -> str:
    """Each convolution of VGG-16 has a mirror image in the decoder, and the last of those gives the scores."""
    stages = list(enumerate(zip(widths, VGG16_CONVOLUTIONS, strict=False), 1))
    for stage, (width, count) in stages:
        net.note(f"Encoder {stage}")
        for index in range(1, count + 1):
            blob = blocks.relu(net, _normalised(net, f"conv{stage}_{index}", blob, width, learning, **more))
        blob = _pooled(net, stage, blob)
    for stage, (width, count) in reversed(stages):
        blob = _unpooled(net, stage, blob)
        for index in range(count, stage == 1, -1):
            outputs = width if index > 1 else widths[stage - 2]
            blob = blocks.relu(net, _normalised(net, f"conv{stage}_{index}_D", blob, outputs, learning, **more))
    return blocks.conv(net, "score", blob, len(CAMVID))


def basic(net: Draft, blob: str, learning: bool) -> str:
    """Four encoders and four decoders of one 7x7 convolution each. The decoders have no ReLU."""
    for stage in (1, 2, 3, 4):
        net.note(f"Encoder {stage}")
        blob = _normalised(net, f"conv{stage}", blob, 64, learning, 7, bias_term=False)
        blob = _pooled(net, stage, blocks.relu(net, blob))
    for stage in (4, 3, 2, 1):
        blob = _normalised(net, f"conv{stage}_D", _unpooled(net, stage, blob), 64, learning, 7, bias_term=False)
    return blocks.conv(net, "score", blob, len(CAMVID), 1)


def narrow(net: Draft, blob: str, learning: bool) -> str:
    net.note("At half size, four stages see as far as SegNet's five.")
    half = net.add("half", "Pooling", blob, pool="AVE", kernel_size=2, stride=2)
    return net.add("upscore", "Interp", segnet(net, half, learning, NARROW_WIDTHS, bias_term=False), "data")


def resnet(net: Draft, blob: str, learning: bool) -> str:
    *skips, blob = blocks.resnet(net, blob, 18, 3)
    net.note("Context: dilated convolutions in place of ResNet's last stage")
    blob = blocks.conv_bn_relu(net, "context", blob, 128, 1)
    for dilation in (2, 4, 8):
        wider = blocks.conv_bn_relu(net, f"context{dilation}", blob, 128, dilation=dilation)
        blob = net.add(f"context{dilation}_sum", "Eltwise", blob, wider)
    for stride, skip, width in zip((8, 4, 2), reversed(skips), (96, 48, 32), strict=True):
        net.note(f"Decoder at stride {stride}")
        joined = net.add(f"join{stride}", "Concat", net.add(f"up{stride}", "Interp", blob, skip), skip)
        blob = blocks.conv_bn_relu(net, f"decode{stride}", joined, width)
    return net.add("upscore", "Interp", blocks.conv(net, "score", blob, len(CAMVID), 1), "data")


@dataclass(frozen=True)
class Design:
    description: str
    body: Callable[[Draft, str, bool], str]
    solver_note: str
    solver: dict[str, Any]
    scenes: dict[str, Any]
    augment: dict[str, Any] | None = None
    # The loss counts these classes this many times.
    emphasis: dict[str, float] | None = None


_PAPER = {"type": "SGD", "base_lr": 0.1, "lr_policy": "fixed", "momentum": 0.9, "weight_decay": 0.0005}
_PAPER |= {"median_frequency_weights": True, "max_iter": 40000, "snapshot": 5000}
_PAPER_NOTE = "The solver of Huang et al. The result, with its BN statistics measured, suits the deploy file as it is."
_segnet = partial(Design, solver_note=_PAPER_NOTE, solver=_PAPER, scenes={"split": "train", "batch_size": 6})

DESIGNS = {
    "": _segnet("SegNet: VGG-16 and its mirror image, which unpools by indices", segnet),
    "basic_": _segnet("SegNet-Basic: four encoders and decoders of one 7x7 convolution", basic),
    "narrow_": _segnet(
        "SegNet at a quarter of the width and half the size, for a CPU",
        narrow,
        solver_note=f"{_PAPER_NOTE} Averaging the weights calms a run this short.",
        solver=_PAPER | {"max_iter": 2000, "snapshot": 500, "average_share": 0.2},
    ),
    "resnet_": Design(
        "ResNet-18 with a light decoder: the most accurate segmenter here",
        resnet,
        "Start from ImageNet: -weights with the model.safetensors of timm/resnet18.tv_in1k.",
        {"type": "AdamW", "base_lr": 0.0015, "weight_decay": 0.02, "lr_policy": "cosine", "warmup_share": 0.04}
        | {"max_iter": 6000, "snapshot": 2000, "average_share": 0.1, "precision": "fast"},
        {"split": "train+val", "batch_size": 8},
        {"crop_size": 352, "flip": True, "scale": {"min": 0.8, "max": 1.6}, "photometric_share": 0.6}
        | {"gamma": {"min": 0.7, "max": 1.4}, "color": {"min": 0.9, "max": 1.1}, "contrast": {"min": -0.2, "max": 0.2}},
        dict.fromkeys(("pole", "sign", "fence", "pedestrian", "bicyclist"), 2.5),
    ),
}


def _draft(design: Design, note: str, **info: Any) -> Draft:
    extras = [{"name": name, "role": role, "scale": scale} for name, (role, _, scale) in EXTRAS.items()]
    info |= {"dialect": "bvlc", "input": [{"name": "data", **blocks.IMAGENET_INPUT}, *extras]}
    info |= {"class_name": list(CAMVID), "class_color": list(CAMVID.values())}
    comment = f"{design.description}.\n{_STAGES_NOTE}\n{note}"
    return Draft(design.description.partition(":")[0].partition(" at ")[0], comment, model_info=info)


def _scores(net: Draft, design: Design, learning: bool) -> str:
    net.note()
    net.add("input", "Concat", "data", **_WITHOUT_EXTRAS)
    for stage in EXTRAS:
        net.add(f"with_{stage}", "Concat", "data", stage, top="input", include={"stage": stage})
    return design.body(net, "input", learning)


def deploy(design: Design) -> Draft:
    note = "For other classes, change class_name, class_color and the num_output of `score`."
    net = _draft(design, note, description=design.description, output="prob")
    net.note()
    net.add("data", "Input", shape={"dim": [1, 3, 360, 480]})
    for stage, (_, channels, _) in EXTRAS.items():
        net.add(stage, "Input", shape={"dim": [1, channels, 360, 480]}, include={"stage": stage})
    net.add("prob", "Softmax", _scores(net, design, learning=False))
    return net


def train(design: Design) -> Draft:
    net = _draft(design, "Maps are read from $MAPS/three_edges and $MAPS/motion_boundary, as `detect` writes them.")
    net.note()
    scenes = {"source": "$CAMVID", "label": "CLASSES", **design.scenes}
    scenes |= {"augment_param": design.augment} if design.augment else {}
    net.add("scenes", "SceneData", top=["data", "label"], **scenes | _WITHOUT_EXTRAS)
    for stage in EXTRAS:
        maps = {} if stage == "flow" else {"map_folder": "$MAPS"}
        net.add("scenes", "SceneData", top=["data", stage, "label"], include={"stage": stage}, **scenes | maps)
    scores = _scores(net, design, learning=True)
    net.note()
    loss: dict[str, Any] = {"ignore_label": VOID}
    if design.emphasis:
        loss |= {"weight_by_label_freqs": True, "class_weighting": [design.emphasis.get(name, 1) for name in CAMVID]}
    net.add("loss", "SoftmaxWithLoss", scores, "label", loss_param=loss)
    return net


def files() -> dict[str, Draft | str]:
    written: dict[str, Draft | str] = {}
    for prefix, design in DESIGNS.items():
        where = {"display": 100, "snapshot_prefix": f"{prefix}segnet"}
        solver = message_text(
            pb.SolverParameter, design.solver_note, net=f"{prefix}train.prototxt", **design.solver | where
        )
        parts: dict[str, Draft | str] = {"deploy": deploy(design), "train": train(design), "solver": solver}
        written |= {f"{prefix}{part}.prototxt": text for part, text in parts.items()}
    return written
