"""The `motion` model: a picture stream and a motion stream that meet at every level, under a U-shaped decoder."""

from caffe_compat.media.inputs import ROLES
from caffe_compat.prototxt.blocks import IMAGENET_INPUT, conv_bn, conv_bn_relu, resnet
from caffe_compat.prototxt.draft import Draft
from caffe_compat.prototxt.motion.pieces import LOSS, PHOTOMETRIC, doubled, residual, solver, summed

# The motion stream's channels at each stride.
WIDTHS = {4: 48, 8: 64, 16: 96, 32: 96}
MODEL_INFO = {
    "description": "Motion boundaries: the outlines of what moves between two frames",
    "input": [{"name": "data", **IMAGENET_INPUT}, {"name": "cues", "role": "MOTION_CUES"}],
    "output": "boundaries",
    "flow": "dis-newton",
}


def _body(net: Draft) -> str:
    net.note("The picture stream works at half size, which quarters its cost and doubles what it sees.")
    half = net.add("half", "Pooling", "data", pool="AVE", kernel_size=2, stride=2)
    picture = dict(zip(WIDTHS, resnet(net, half, stages=3, lr_mult=0.2), strict=True))

    net.note("The motion stream, stride 2")
    starts = (conv_bn(net, f"down2_{source}", source, 32, stride=2) for source in ("cues", "data"))
    blob = finest = conv_bn_relu(net, "down2", summed(net, "down2_both", *starts), 32)
    skips = {}
    for stride, width in WIDTHS.items():
        net.note(f"The motion stream, stride {stride}")
        name = f"down{stride}"
        motion = conv_bn(net, f"{name}_motion", blob, width, stride=2)
        blob = summed(net, f"{name}_both", motion, conv_bn(net, f"{name}_picture", picture[stride], width, 1))
        blob = skips[stride] = residual(net, name, blob, width, (2, 3) if stride == 32 else (1, 1))

    for stride in (16, 8, 4):
        net.note(f"The decoder, stride {stride}")
        name, width, skip = f"up{stride}", WIDTHS[stride], skips[stride]
        blob = summed(net, f"{name}_both", skip, doubled(net, f"{name}_coarse", blob, width, skip))
        blob = conv_bn_relu(net, name, blob, width) if stride == 16 else residual(net, name, blob, width)
    net.note("The decoder, stride 2 and full size")
    detail = conv_bn(net, "up2_detail", finest, 16, 1)
    blob = summed(net, "up2_both", detail, doubled(net, "up2_coarse", blob, 16, finest))
    blob = conv_bn_relu(net, "up2", blob, 16)
    start = {"weight_filler": {"type": "constant", "value": 0.01}, "bias_filler": {"type": "constant", "value": -3.5}}
    return doubled(net, "logits", blob, 1, "data", kernel_size=4, pad=1, bias_term=True, **start)


def _deploy() -> Draft:
    net = Draft("motion", model_info=MODEL_INFO)
    net.note()
    shapes = [{"dim": [1, channels, 480, 854]} for channels in (3, ROLES["MOTION_CUES"].channels)]
    net.add("inputs", "Input", top=["data", "cues"], shape=shapes)
    logits = _body(net)
    net.note("A line whose place is uncertain by a few pixels gets a low probability at each, so all are raised.")
    net.add("boundaries", "Sigmoid", net.add("raised", "Power", logits, shift=1))
    return net


def _data(net: Draft, split: str, **rule: object) -> None:
    davis = {"source": "$MOTION_DATA/DAVIS", "split": split}
    wider = {"rotate": 15, "scale": {"min": 0.7, "max": 1.3}, "stretch": {"min": 0.8, "max": 1.25}}
    turned = {"rotate": 25, "scale": {"min": 0.9, "max": 1.3}}
    mix = [
        # Most are only cut and flipped, which is quicker and leaves the flow's flaws at their true size.
        {"source": "$MOTION_DATA/scenes", "weight": 0.2},
        {"source": "$MOTION_DATA/scenes", "weight": 0.05, "augment_param": {"flip_vertical": True}},
        {"source": "$MOTION_DATA/scenes", "weight": 0.08, "augment_param": turned},
        {"source": "$MOTION_DATA/subject_scenes", "weight": 0.19},
        {"source": "$MOTION_DATA/subject_scenes", "weight": 0.05, "augment_param": turned},
        {"source": "$MOTION_DATA/plain_scenes", "weight": 0.2},
        {**davis, "weight": 0.42, "both_directions": True, "augment_param": wider},
        {**davis, "weight": 0.01, "still": True},
    ]
    labels = {"label": ["MOTION_BOUNDARIES"], "flow_level": [0.5, 0.7, 1, 1.4], "consensus": 0, "spread": 1.3}
    data = {"batch_size": 2, "crop_sizes": 4, "mix": mix, **labels}
    augment = {"crop_height": 384, "crop_width": 512, "flip": True, **PHOTOMETRIC}
    net.add("scenes", "SceneData", top=["data", "cues", "label"], scene_data_param=data, augment_param=augment, **rule)


def _train() -> Draft:
    net = Draft("motion", "$MOTION_DATA is the folder that data.sh fills.", model_info=MODEL_INFO)
    net.note("The stage `all` adds the held-out videos.")
    _data(net, "train", exclude={"stage": ["all"]})
    _data(net, "train+heldout", include={"stage": ["all"]})
    net.add("loss", "SigmoidCrossEntropyLoss", _body(net), "label", loss_param=LOSS)
    return net


def files() -> dict[str, object]:
    small = [f"scenes.{each}" for each in ("augment_param.crop_height=224", "augment_param.crop_width=256")]
    learning = {"final_lr_ratio": 0.1, "statistics_iter": 100, "set": [*small, "scenes.scene_data_param.batch_size=4"]}
    widening = {"set": ["*bn*.batch_norm_param.use_global_stats=true"], "average_share": 0.4}
    finishing = widening | {"train_state": {"stage": ["all"]}, "random_seed": 2}
    curriculum = [
        {"name": "learn", "base_lr": 0.0015, "max_iter": 12000, "solver": learning},
        {"name": "widen", "max_iter": 3000, "solver": widening | {"final_lr_ratio": 0.6}},
        {"name": "finish", "max_iter": 950, "solver": finishing},
    ]
    comment = "Later stages show whole scenes, in batches too small to give normalisation statistics."
    rounds = solver(comment, 0.00025, snapshot_prefix="motion", curriculum=curriculum)
    return {"deploy.prototxt": _deploy(), "train.prototxt": _train(), "solver.prototxt": rounds}
