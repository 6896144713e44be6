"""The `two-stream` model: the thesis's residual fusion on raw flow, at a quarter of the width."""

from typing import Any

from caffe_compat.prototxt.blocks import adamw
from caffe_compat.prototxt.draft import Draft, message_text
from caffe_compat.prototxt.two_stream.networks import (
    FLOW_LEVELS,
    LIGHT_AUGMENTATION,
    SOFT_LINES,
    Build,
    add_loss,
    narrow_build,
    residual_fusion,
)
from caffe_compat.schema.messages import pb

BUILD = narrow_build(0.25)
STREAMS = ("spatial", "dynamic")


def _start(build: Build, comment: str = "") -> Draft:
    info = {
        "description": "Motion boundaries by the thesis's network: HED on the frame, HED on its flow, and their fusion",
        "input": [build.input_info(name) for name in ("data", "flow")],
        "output": "boundaries",
        "flow": "dis-fine",
    }
    net = Draft("two-stream", comment, model_info=info)
    net.note()
    return net


def deploy(build: Build = BUILD) -> Draft:
    net = _start(build)
    net.add("inputs", "Input", top=["data", "flow"], shape=[{"dim": [1, channels, 480, 854]} for channels in (3, 2)])
    logits, streams = residual_fusion(net, build)
    net.note("Each stream's own answer, for --blob, and the result")
    for name, blob in zip((*STREAMS, "boundaries"), (*streams, logits), strict=True):
        net.add(name, "Sigmoid", blob)
    return net


def train(build: Build = BUILD) -> Draft:
    net = _start(build, "recipe.sh sets $SCENES and $DAVIS.")
    davis: dict[str, Any] = {"source": "$DAVIS", "split": "train"}
    wider = {"rotate": 20, "scale": {"min": 0.6, "max": 1.3}, "stretch": {"min": 0.8, "max": 1.25}}
    turned = {"rotate": 25, "scale": {"min": 0.85, "max": 1.3}}
    mix = [
        {"source": "$SCENES", "weight": 0.55, "augment_param": {"flip_vertical": True}},
        {"source": "$SCENES", "weight": 0.22, "augment_param": turned},
        # Neighbouring frames are much alike, and each costs an estimate of its flow.
        {**davis, "weight": 0.22, "only": ["*[05]"], "augment_param": wider},
        {**davis, "weight": 0.01, "still": True},
    ]
    data = {"batch_size": 3, "mix": mix, "label": ["MOTION_BOUNDARIES"], "flow_level": FLOW_LEVELS, **SOFT_LINES}
    net.add(
        "scenes",
        "SceneData",
        top=["data", "flow", "label"],
        scene_data_param=data | {"crop_sizes": 16},
        augment_param={"crop_size": 160, **LIGHT_AUGMENTATION},
    )
    logits, streams = residual_fusion(net, build)
    net.note("Each stream also has to answer alone.")
    for name, blob in zip(STREAMS, streams, strict=True):
        add_loss(net, f"{name}_loss", blob, build, loss_weight=0.2)
    add_loss(net, "loss", logits, build)
    return net


def files() -> dict[str, object]:
    larger = ["scenes.scene_data_param.batch_size=2", "scenes.augment_param.crop_size=256"]
    solver = message_text(
        pb.SolverParameter,
        "Sized for one CPU core. The spatial stream is trained already, and learns at a quarter of the rate.\n"
        "The second stage has larger crops, for the layers that see furthest.",
        net="train.prototxt",
        **adamw(base_lr=0.001, weight_decay=0.05),
        set=["conv*.param=[{ lr_mult: 0.25 }, { lr_mult: 0.25 }]"],
        precision="fast",
        random_seed=1,
        display=200,
        average_loss=200,
        snapshot=500,
        snapshot_prefix="two-stream",
        curriculum=[
            {"name": "learn", "max_iter": 5000, "solver": {"final_lr_ratio": 0.3}},
            {"name": "widen", "base_lr": 0.0003, "max_iter": 1200, "solver": {"average_share": 0.4, "set": larger}},
        ],
    )
    return {"deploy.prototxt": deploy(), "train.prototxt": train(), "solver.prototxt": solver}
