"""The `edges` model, a light ImageNet trunk under a thin top-down decoder."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from caffe_compat.prototxt.blocks import IMAGENET_INPUT, conv_bn, efficientnet_lite0, relu
from caffe_compat.prototxt.draft import Draft, message_text
from caffe_compat.schema.messages import pb

# The decoder's channels, from stride 2 on.
DECODER_WIDTHS = (16, 32, 64, 96, 96)
FROZEN = [{"lr_mult": 0}]


def _doubled(net: Draft, name: str, bottom: str, like: str, **settings: Any) -> str:
    """An odd kernel, because the trunk's strided convolutions are centred on whole pixels."""
    return net.add(name, "AutoCrop", net.add(f"{name}_whole", "Deconvolution", bottom, stride=2, **settings), like)


def _decoder(net: Draft, features: Sequence[str]) -> str:
    blob = ""
    for level in reversed(range(len(DECODER_WIDTHS))):
        net.note(f"Decoder, stride {2 << level}")
        name, width = f"up{2 << level}", DECODER_WIDTHS[level]
        side = conv_bn(net, f"{name}_side", features[level], width, 1)
        if blob:
            bilinear = {"weight_filler": {"type": "bilinear"}, "param": FROZEN, "bias_term": False, "group": width}
            coarse = _doubled(net, f"{name}_coarse", blob, side, num_output=width, kernel_size=3, **bilinear)
            side = net.add(f"{name}_sum", "Eltwise", side, coarse)
        blob = relu(net, conv_bn(net, name, relu(net, side), DECODER_WIDTHS[max(level - 1, 0)], 3))
    net.note("Full size")
    return _full_size(net, "logits", blob)


def _full_size(net: Draft, name: str, bottom: str) -> str:
    start = {"weight_filler": {"type": "gaussian", "std": 0.01}, "bias_filler": {"type": "constant", "value": -3}}
    return _doubled(net, name, bottom, "data", num_output=1, kernel_size=5, **start)


def _brightened(net: Draft, logits: str) -> str:
    return net.add("contrast", "Power", logits, scale=1.25, shift=2.2)


def _draft(output: str, description: str = "") -> Draft:
    info = {"input": [{"name": "data", **IMAGENET_INPUT}], "output": output}
    net = Draft("edges", model_info=info | ({"description": description} if description else {}))
    net.note()
    return net


# Those of the wide blobs inside the trunk's blocks, which take most of the time to measure.
_FIXED_STATISTICS = [f"{names}.batch_norm_param.use_global_stats=true" for names in ("*bn1", "blocks.[1-5].*.bn2")]


def _augmentation(crop: int, scales: tuple[float, float]) -> dict[str, Any]:
    return {
        "crop_size": crop,
        "flip": True,
        "scale": {"min": scales[0], "max": scales[1]},
        "stretch": {"min": 0.8, "max": 1.25},
        "brightness": 0.05,
        "contrast": {"min": -0.3, "max": 0.3},
        "color": {"min": 0.85, "max": 1.15},
        "saturation": {"min": 0.4, "max": 1.4},
        "photometric_share": 0.8,
    }


def _labelled_data(net: Draft) -> None:
    """What label.py writes."""
    net.note("Over half of the samples are not resampled, which would blur them.")
    varied, annotated = _augmentation(272, (0.7, 1.45)) | {"rotate": 12}, {"source": "$LABELLED/annotated.txt"}
    plain = {key: value for key, value in varied.items() if key not in ("scale", "stretch", "rotate")}
    plain["photometric_share"] = 0.3
    mix = [
        {"weight": 0.5},
        {"weight": 0.2, "augment_param": varied},
        {"weight": 0.1, **annotated},
        {"weight": 0.2, "augment_param": varied, **annotated},
    ]
    data = {"source": "$LABELLED", "map_folder": "$LABELLED/maps", "label": ["MAPS"], "batch_size": 8, "crop_sizes": 32}
    add = partial(net.add, "labelled", "SceneData", top=["data", "label"])
    add(scene_data_param=data | {"mix": mix}, augment_param=plain, exclude={"stage": ["borders"]})
    net.note("Small crops, many of them blank, teach it that a picture's border is no boundary.")
    data |= {"mix": [{"weight": 0.4}, {"weight": 0.6, "source": "$LABELLED/blanks.txt"}]}
    add(scene_data_param=data, augment_param=plain | {"crop_size": 96}, include={"stage": ["borders"]})


def _training_data(net: Draft) -> None:
    # Most samples are nearly upright, like the pictures that the model will be shown.
    mix = [{"weight": 0.6, "augment_param": {"rotate": 10}}, {"weight": 0.4, "augment_param": {"rotate": 180}}]
    net.add(
        "bsds",
        "SceneData",
        top=["data", "label"],
        include={"phase": "TRAIN"},
        scene_data_param={
            "source": "$BSDS",
            "split": "train+val",
            "batch_size": 8,
            "mix": mix,
            "crop_sizes": 8,
            # Near the share of annotators who drew a boundary within a pixel or two.
            "label": ["OBJECT_BOUNDARIES"],
            "spread": 1.5,
            "spread_each": True,
        },
        augment_param=_augmentation(320, (0.75, 1.5)),
    )


def _solver(net: str, base_lr: float, max_iter: int, **more: Any) -> str:
    return message_text(
        pb.SolverParameter,
        net=net,
        type="AdamW",
        momentum=0.9,
        momentum2=0.99,
        lr_policy="cosine",
        warmup_share=0.04,
        base_lr=base_lr,
        weight_decay=0.05,
        max_iter=max_iter,
        precision="fast",
        random_seed=1,
        display=200,
        average_loss=200,
        **more,
    )


def files() -> dict[str, object]:
    deploy = _draft("edges", "Object boundaries in a picture: small, fast, and better than HED")
    deploy.add("data", "Input", shape=[{"dim": [1, 3, 321, 481]}])
    logits = _decoder(deploy, efficientnet_lite0(deploy, lr_mult=1, activation="ReLU"))
    deploy.note("The logits estimate a share of annotators, low for most true boundaries. This brightens them.")
    deploy.add("edges", "Sigmoid", _brightened(deploy, logits))

    train = _draft("logits")
    _training_data(train)
    logits = _decoder(train, efficientnet_lite0(train, lr_mult=0.4, activation="ReLU"))
    loss = {"ignore_label": 255, "normalization": "VALID"}
    train.add("loss", "SigmoidCrossEntropyLoss", logits, "label", loss_param=loss, include={"phase": "TRAIN"})

    distil = _draft("logits")
    _labelled_data(distil)
    logits = _decoder(distil, efficientnet_lite0(distil, lr_mult=0.4, activation="ReLU"))
    distil.note("A second output learns the teacher's soft maps, and the first learns its lines, thinned.")
    soft = _full_size(distil, "soft", "up2")
    distil.add("loss", "SigmoidCrossEntropyLoss", soft, "label", loss_param=loss)
    distil.note("This needs --plugin thin_lines.py.")
    thin = distil.add("thin", "ThinLines", soft, "label")
    shown = _brightened(distil, logits)
    distil.add("thin_loss", "SigmoidCrossEntropyLoss", shown, thin, loss_param=loss)

    return {
        "deploy.prototxt": deploy,
        "train.prototxt": train,
        "solver.prototxt": _solver("train.prototxt", 2e-3, 8000, average_share=0.2, cuda_graph=True),
        "distil.prototxt": distil,
        "distil_solver.prototxt": _solver(
            "distil.prototxt", 2e-3, 4750, final_lr_ratio=0.5, snapshot=500, clip_gradients=1, set=_FIXED_STATISTICS
        ),
    }
