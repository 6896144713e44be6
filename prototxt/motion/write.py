"""The `motion` model: a picture stream and a motion stream that meet at every level, under a U-shaped decoder."""

from typing import Any

from caffe_compat.media.inputs import ROLES
from caffe_compat.prototxt.blocks import IMAGENET_INPUT, adamw, conv_bn, conv_bn_relu, relu, resnet
from caffe_compat.prototxt.draft import Draft, message_text
from caffe_compat.schema.messages import pb

# The motion stream's channels at each stride.
WIDTHS = {4: 48, 8: 64, 16: 96, 32: 96}
HELD_OUT = ["bmx-bumps/*", "car-turn/*", "hike/*", "mallard-water/*"]
MODEL_INFO = {
    "description": "Motion boundaries: the outlines of what moves between two frames",
    "input": [{"name": "data", **IMAGENET_INPUT}, {"name": "cues", "role": "MOTION_CUES"}],
    "output": "boundaries",
    "flow": "dis",
}


def _sum(net: Draft, name: str, *bottoms: str) -> str:
    return relu(net, net.add(name, "Eltwise", *bottoms))


def _residual(net: Draft, name: str, bottom: str, width: int, dilations: tuple[int, int] = (1, 1)) -> str:
    inner = conv_bn_relu(net, f"{name}_a", bottom, width, dilation=dilations[0])
    return _sum(net, name, bottom, conv_bn(net, f"{name}_b", inner, width, dilation=dilations[1]))


def _doubled(net: Draft, name: str, bottom: str, outputs: int, like: str, **settings: Any) -> str:
    plain: dict[str, Any] = {"kernel_size": 2, "bias_term": False, "weight_filler": {"type": "gaussian", "std": 0.05}}
    whole = net.add(f"{name}_whole", "Deconvolution", bottom, num_output=outputs, stride=2, **plain | settings)
    return net.add(name, "Crop", whole, like, offset=0)


def _body(net: Draft) -> str:
    net.note("The picture stream works at half size, which quarters its cost and doubles what it sees.")
    half = net.add("half", "Pooling", "data", pool="AVE", kernel_size=2, stride=2)
    picture = dict(zip(WIDTHS, resnet(net, half, stages=3, lr_mult=0.2), strict=True))

    net.note("The motion stream, stride 2")
    starts = (conv_bn(net, f"down2_{source}", source, 32, stride=2) for source in ("cues", "data"))
    blob = finest = conv_bn_relu(net, "down2", _sum(net, "down2_both", *starts), 32)
    skips = {}
    for stride, width in WIDTHS.items():
        net.note(f"The motion stream, stride {stride}")
        name = f"down{stride}"
        motion = conv_bn(net, f"{name}_motion", blob, width, stride=2)
        blob = _sum(net, f"{name}_both", motion, conv_bn(net, f"{name}_picture", picture[stride], width, 1))
        blob = skips[stride] = _residual(net, name, blob, width, (2, 3) if stride == 32 else (1, 1))

    for stride in (16, 8, 4):
        net.note(f"The decoder, stride {stride}")
        name, width, skip = f"up{stride}", WIDTHS[stride], skips[stride]
        blob = _sum(net, f"{name}_both", skip, _doubled(net, f"{name}_coarse", blob, width, skip))
        blob = conv_bn_relu(net, name, blob, width) if stride == 16 else _residual(net, name, blob, width)
    net.note("The decoder, stride 2 and full size")
    detail = conv_bn(net, "up2_detail", finest, 16, 1)
    blob = _sum(net, "up2_both", detail, _doubled(net, "up2_coarse", blob, 16, finest))
    blob = conv_bn_relu(net, "up2", blob, 16)
    start = {"weight_filler": {"type": "constant", "value": 0.01}, "bias_filler": {"type": "constant", "value": -3.5}}
    return _doubled(net, "logits", blob, 1, "data", kernel_size=4, pad=1, bias_term=True, **start)


def _deploy() -> Draft:
    net = Draft("motion", model_info=MODEL_INFO)
    net.note()
    shapes = [{"dim": [1, channels, 480, 854]} for channels in (3, ROLES["MOTION_CUES"].channels)]
    net.add("inputs", "Input", top=["data", "cues"], shape=shapes)
    logits = _body(net)
    net.note("A line whose place is uncertain by a few pixels gets a low probability at each, so all are raised.")
    net.add("boundaries", "Sigmoid", net.add("raised", "Power", logits, shift=1))
    return net


def _train() -> Draft:
    net = Draft("motion", "recipe.sh makes the synthetic scenes and sets $SCENES and $DAVIS.", model_info=MODEL_INFO)
    net.note()
    davis = {"source": "$DAVIS", "split": "train", "skip": HELD_OUT}
    wider = {"rotate": 20, "scale": {"min": 0.6, "max": 1.4}, "stretch": {"min": 0.8, "max": 1.25}}
    mix = [
        # Most are only cut and flipped, which is quicker and leaves the flow's flaws at their true size.
        {"source": "$SCENES", "weight": 0.52},
        {"source": "$SCENES", "weight": 0.1, "augment_param": {"flip_vertical": True}},
        {"source": "$SCENES", "weight": 0.2, "augment_param": {"rotate": 25, "scale": {"min": 0.85, "max": 1.3}}},
        {**davis, "weight": 0.17, "both_directions": True, "augment_param": wider},
        {**davis, "weight": 0.01, "still": True},
    ]
    net.add(
        "scenes",
        "SceneData",
        top=["data", "cues", "label"],
        scene_data_param={
            "batch_size": 4,
            "mix": mix,
            "label": ["MOTION_BOUNDARIES"],
            "flow_level": [0.5, 0.7, 1, 1.4],
            "consensus": 0,
            "spread": 1.3,
        },
        augment_param={
            "crop_height": 224,
            "crop_width": 256,
            "flip": True,
            "brightness": 0.04,
            "contrast": {"min": -0.3, "max": 0.2},
            "gamma": {"min": 0.7, "max": 1.4},
            "color": {"min": 0.8, "max": 1.2},
            "saturation": {"min": 0.3, "max": 1.3},
            "photometric_share": 0.7,
        },
    )
    logits = _body(net)
    net.add(
        "loss", "SigmoidCrossEntropyLoss", logits, "label", loss_param={"ignore_label": 255, "normalization": "VALID"}
    )
    return net


def files() -> dict[str, object]:
    fixed = "*bn*.batch_norm_param.use_global_stats=true"
    whole = ("scene_data_param.batch_size=2", "augment_param.crop_height=384", "augment_param.crop_width=512")
    settled = {"average_share": 0.2, "set": [fixed]}
    widened = {"average_share": 0.4, "warmup_iter": 50, "set": [fixed, *(f"scenes.{change}" for change in whole)]}
    solver = message_text(
        pb.SolverParameter,
        "Sized for one CPU core. Statistics of so small a batch are noisy, so later stages keep them fixed.\n"
        "The last shows whole scenes, for the layers that see further than a crop reaches.",
        net="train.prototxt",
        **adamw(base_lr=0.0015, weight_decay=0.03),
        precision="fast",
        random_seed=1,
        display=200,
        average_loss=200,
        snapshot=1000,
        snapshot_prefix="motion",
        curriculum=[
            {"name": "learn", "max_iter": 6600, "solver": {"final_lr_ratio": 0.37, "statistics_iter": 100}},
            {"name": "settle", "base_lr": 0.0004, "max_iter": 4100, "solver": settled},
            {"name": "widen", "base_lr": 0.00025, "max_iter": 1700, "solver": widened},
        ],
    )
    return {"deploy.prototxt": _deploy(), "train.prototxt": _train(), "solver.prototxt": solver}
