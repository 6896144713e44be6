"""The `moving-objects` model: an ImageNet trunk and a motion stream that meet at every level, under a decoder."""

from typing import Any

from caffe_compat.media.inputs import ROLES
from caffe_compat.prototxt.blocks import IMAGENET_INPUT, conv, conv_bn, conv_bn_relu, efficientnet_lite0, relu
from caffe_compat.prototxt.draft import Draft
from caffe_compat.prototxt.motion.pieces import LOSS, PHOTOMETRIC, doubled, residual, solver, summed

# The motion stream's channels at each stride.
WIDTHS = {4: 32, 8: 64, 16: 96, 32: 128}
HEIGHT = 320
INPUTS: list[dict[str, Any]] = [
    {"name": "data", **IMAGENET_INPUT},
    {"name": "cues", "role": "MOTION_CUES"},
    {"name": "relative_flow", "role": "RELATIVE_FLOW"},
    {"name": "boundaries", "role": "MOTION_BOUNDARY", "scale": [4]},
]
MODEL_INFO = {
    "description": "Masks of the objects that move between two frames",
    "input": INPUTS,
    "output": "logits",
    "logits": True,
    "class_name": ["background", "moving"],
    "class_color": ["#000000", "#ff3c28"],
    "flow": "dis-newton",
    "max_resolution": HEIGHT,
    "smallest_region": 0.0005,
}
PLAIN = {"stage": ["no_boundaries"]}


def _with_boundaries(net: Draft, name: str, width: int, *bottoms: str) -> str:
    """The sum of `bottoms`, which have stride 2, and of what the boundaries say. That starts at nothing."""
    silent: dict[str, Any] = {"weight_filler": {"type": "constant"}, "param": [{"lr_mult": 5}], "bias_term": False}
    lines = conv(net, f"{name}_boundaries", "boundaries", width, 5, stride=2, exclude=PLAIN, **silent)
    net.add(name, "Eltwise", *bottoms, lines, exclude=PLAIN)
    return relu(net, net.add(f"{name}_plain", "Eltwise", *bottoms, top=name, include=PLAIN))


def _with_context(net: Draft, bottom: str, width: int) -> str:
    net.note("What counts as the object depends on what else is in the frame.")
    strongest = net.add("strongest", "Pooling", bottom, pool="MAX", global_pooling=True)
    context = net.add("context", "InnerProduct", strongest, num_output=width, weight_filler={"type": "constant"})
    return residual(net, "whole", net.add("informed", "Bias", bottom, context, axis=0), width, (2, 4))


def _body(net: Draft) -> str:
    picture = dict(zip((2, *WIDTHS), efficientnet_lite0(net, lr_mult=0.15), strict=True))
    net.note("The motion stream, stride 2")
    starts = (conv_bn(net, f"down2_{source}", source, 24, stride=2) for source in ("cues", "relative_flow"))
    blob = finest = _with_boundaries(net, "down2", 24, *starts)
    skips = {}
    for stride, width in WIDTHS.items():
        net.note(f"The motion stream, stride {stride}")
        name = f"down{stride}"
        motion = conv_bn(net, f"{name}_motion", blob, width, stride=2)
        blob = summed(net, f"{name}_both", motion, conv_bn(net, f"{name}_picture", picture[stride], width, 1))
        blob = skips[stride] = residual(net, name, blob, width, (1, 2) if stride > 8 else (1, 1))
    blob = _with_context(net, blob, WIDTHS[32])

    for stride in (16, 8, 4):
        net.note(f"The decoder, stride {stride}")
        name, width, skip = f"up{stride}", WIDTHS[stride], skips[stride]
        blob = summed(net, f"{name}_both", skip, doubled(net, f"{name}_coarse", blob, width, skip))
        blob = residual(net, name, blob, width)
    net.note("The decoder, stride 2 and full size")
    details = conv_bn(net, "up2_motion", finest, 16, 1), conv_bn(net, "up2_picture", picture[2], 16, 1)
    blob = _with_boundaries(net, "up2_both", 16, *details, doubled(net, "up2_coarse", blob, 16, finest))
    blob = conv_bn_relu(net, "up2", blob, 16)
    start = {"weight_filler": {"type": "constant", "value": 0.01}, "bias_filler": {"type": "constant", "value": -2}}
    return doubled(net, "logits", blob, 1, "data", kernel_size=4, pad=1, bias_term=True, **start)


def _deploy() -> Draft:
    net = Draft(
        "moving-objects", "The stage `no_boundaries` is for weights trained without them.", model_info=MODEL_INFO
    )
    net.note()
    shapes = [{"dim": [1, ROLES[each["role"]].channels, HEIGHT, 568]} for each in INPUTS]
    net.add("inputs", "Input", top=[each["name"] for each in INPUTS], shape=shapes)
    net.add("unused", "Silence", "boundaries", top=[], include=PLAIN)
    _body(net)
    return net


def _data(net: Draft, split: str, boundaries: bool, shrink: float = 1, **rule: object) -> None:
    def scale(low: float, high: float) -> dict[str, Any]:
        return {"scale": {"min": round(low * shrink, 2), "max": round(high * shrink, 2)}}

    def source(name: str, weight: float, **settings: Any) -> dict[str, Any]:
        maps = {"map_folder": f"$MAPS/{name}"} if boundaries else {}
        return {"source": f"$MOTION_DATA/{name}", "weight": weight, **maps, **settings}

    wider = {"rotate": 12, **scale(0.75, 1.4), "stretch": {"min": 0.75, "max": 1.33}}
    mix = [
        source("subject_scenes", 0.52),
        *([source("scenes", 0.1)] if shrink < 1 else []),
        source(f"DAVIS{HEIGHT}", 0.38, split=split, both_directions=True, augment_param=wider),
    ]
    tops = [*(each["name"] for each in INPUTS[: 3 + boundaries]), "label"]
    data = {"batch_size": round(4 / shrink), "crop_sizes": 4, "mix": mix, "label": ["CLASSES"]}
    augment = {"crop_height": round(HEIGHT * shrink), "crop_width": round(448 * shrink), "flip": True}
    augment |= scale(0.8, 1.15)
    net.add("scenes", "SceneData", top=tops, scene_data_param=data, augment_param=augment | PHOTOMETRIC, **rule)


def _train() -> Draft:
    net = Draft("moving-objects", "recipe.sh sets $MOTION_DATA and $MAPS.", model_info=MODEL_INFO)
    net.note("The stage `start` leaves out the held-out videos, and sees more scenes in its time by shrinking them.")
    _data(net, "train", False, 0.65, include={"stage": ["start"]})
    _data(net, "train+heldout", False, include=PLAIN | {"not_stage": ["start"]})
    _data(net, "train+heldout", True, exclude=PLAIN)
    logits = _body(net)
    net.add("loss", "SigmoidCrossEntropyLoss", logits, "label", loss_param=LOSS)
    net.add("overlap_loss", "SoftJaccardLoss", logits, "label", loss_param={"ignore_label": 255}, loss_weight=0.3)
    return net


def files() -> dict[str, object]:
    # The trunk's first layers are good for any task, and their gradients cost the most.
    fixed = {"freeze": ["conv_stem*", "bn1*", "blocks.[012].*"]}
    first = {"max_iter": 7000, "final_lr_ratio": 0.2, "train_state": {"stage": ["start", "no_boundaries"]}}
    second = {"max_iter": 1800, "average_share": 0.4}
    return {
        "deploy.prototxt": _deploy(),
        "train.prototxt": _train(),
        "start_solver.prototxt": solver("The first round of recipe.sh.", 0.002, **fixed, **first),
        "solver.prototxt": solver("The second round of recipe.sh.", 0.0008, **fixed, **second),
    }
