"""The `edges` model, a light ImageNet trunk under a thin top-down decoder, and the teacher that it learns from."""

from collections.abc import Sequence
from typing import Any

from caffe_compat.prototxt.blocks import IMAGENET_INPUT, batch_norm, conv, relu
from caffe_compat.prototxt.draft import Draft, message_text
from caffe_compat.schema.messages import pb

# EfficientNet-Lite0 after its first block: (channels, kernel, stride, blocks) for each stage.
STAGES = ((24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 2, 3), (112, 5, 1, 3), (192, 5, 2, 4))
# The decoders' channels, from stride 2 on.
STUDENT_WIDTHS, TEACHER_WIDTHS = (16, 32, 64, 96, 96), (32, 64, 192)
BLOCKS, TAPPED_BLOCKS, TOKEN_WIDTH = 12, (6, 9, 12), 384
FROZEN = [{"lr_mult": 0}]


def _normalised(
    net: Draft, name: str, bottom: str, outputs: int, kernel: int, rate: float, norm: str = "", **settings: Any
) -> str:
    rates = {} if rate == 1 else {"param": [{"lr_mult": rate}]}
    blob = conv(net, name, bottom, outputs, kernel, bias_term=False, **rates, **settings)
    return batch_norm(net, blob, (norm, f"{norm}_scale") if norm else (), lr_mult=rate)


def _trunk(net: Draft, stages: int, rate: float, prefix: str = "") -> list[str]:
    """The last top at each stride. The layers have timm's module names, so its weights load as they are."""

    def unit(block: str, name: str, norm: int, bottom: str, outputs: int, kernel: int = 1, **settings: Any) -> str:
        start = prefix + block
        return _normalised(net, start + name, bottom, outputs, kernel, rate, f"{start}bn{norm}", **settings)

    net.note("EfficientNet-Lite0, with ReLU in place of ReLU6")
    blob = relu(net, unit("", "conv_stem", 1, "data", 32, 3, stride=2))
    blob = relu(net, unit("blocks.0.0.", "conv_dw", 1, blob, 32, 3, group=32))
    blob, channels, tops = unit("blocks.0.0.", "conv_pw", 2, blob, 16), 16, []
    for stage, (outputs, kernel, stride, count) in enumerate(STAGES[:stages], 1):
        tops += [blob] * (stride == 2)
        for index in range(count):
            net.note(f"Block {stage}.{index}")
            block, wide = f"blocks.{stage}.{index}.", 6 * channels
            inner = relu(net, unit(block, "conv_pw", 1, blob, wide))
            inner = relu(net, unit(block, "conv_dw", 2, inner, wide, kernel, group=wide, stride=1 if index else stride))
            inner = unit(block, "conv_pwl", 3, inner, outputs)
            blob, channels = net.add(f"{prefix}{block}sum", "Eltwise", blob, inner) if index else inner, outputs
    return [*tops, blob]


def _doubled(net: Draft, name: str, bottom: str, like: str, **settings: Any) -> str:
    """An odd kernel, because the trunk's strided convolutions are centred on whole pixels."""
    return net.add(name, "AutoCrop", net.add(f"{name}_whole", "Deconvolution", bottom, stride=2, **settings), like)


def _decoder(net: Draft, features: Sequence[str], widths: Sequence[int], rate: float, prefix: str = "") -> str:
    blob = ""
    for level in reversed(range(len(widths))):
        net.note(f"Decoder, stride {2 << level}")
        name, width = f"{prefix}up{2 << level}", widths[level]
        side = _normalised(net, f"{name}_side", features[level], width, 1, rate)
        if blob:
            bilinear = {"weight_filler": {"type": "bilinear"}, "param": FROZEN, "bias_term": False, "group": width}
            coarse = _doubled(net, f"{name}_coarse", blob, side, num_output=width, kernel_size=3, **bilinear)
            side = net.add(f"{name}_sum", "Eltwise", side, coarse)
        blob = relu(net, _normalised(net, name, relu(net, side), widths[max(level - 1, 0)], 3, rate))
    net.note("Full size")
    start = {"weight_filler": {"type": "gaussian", "std": 0.01}, "bias_filler": {"type": "constant", "value": -3}}
    rates = {} if rate == 1 else {"param": [{"lr_mult": rate}] * 2}
    return _doubled(net, f"{prefix}logits", blob, "data", num_output=1, kernel_size=5, **start, **rates)


def _student(net: Draft, trunk_rate: float = 1) -> str:
    return _decoder(net, _trunk(net, len(STAGES), trunk_rate), STUDENT_WIDTHS, 1)


def _teacher(net: Draft) -> str:
    """DINOv2 knows what things are, and the first stages of the small trunk where exactly they end."""
    *fine, coarse = _trunk(net, 2, 15, "teacher/")
    net.note("DINOv2-small. Its patches overlap, which halves its stride.")
    patches = net.add(
        "teacher/patches",
        "Convolution",
        "data",
        param=FROZEN * 2,
        convolution_param={"num_output": TOKEN_WIDTH, "kernel_size": 14, "stride": 8, "pad": 7},
    )
    tokens = net.add("teacher/tokens", "PatchTokens", patches, **_own("tokens", width=TOKEN_WIDTH, trained_size=37))
    maps = []
    for number in range(1, BLOCKS + 1):
        name = f"teacher/block{number}"
        tokens = net.add(name, "TransformerBlock", tokens, **_own("block", width=TOKEN_WIDTH, heads=6))
        if number in TAPPED_BLOCKS:
            maps.append(net.add(f"{name}_map", "TokenMap", tokens, patches))
    tapped = net.add("teacher/tapped", "Crop", net.add("teacher/maps", "Concat", *maps), coarse, offset=0)
    both = net.add("teacher/both", "Concat", coarse, tapped)
    return _decoder(net, [*fine, both], TEACHER_WIDTHS, 50, "teacher/")


def _own(name: str, **settings: int) -> dict[str, Any]:
    """The settings block of one of transformer.py's layers."""
    text = "".join(f" {key}: {value}" for key, value in settings.items())
    return {"custom_block": [{"name": f"{name}_param", "text": f"{text} "}]}


def _draft(name: str, comment: str, output: str, description: str = "") -> Draft:
    info = {"input": [{"name": "data", **IMAGENET_INPUT}], "output": output}
    net = Draft(name, comment, model_info=info | ({"description": description} if description else {}))
    net.note()
    return net


def _picture(net: Draft, **rules: Any) -> None:
    net.add("data", "Input", shape=[{"dim": [1, 3, 321, 481]}], **rules)


def _bsds(net: Draft, batch_size: int, scales: tuple[float, float], turned: float) -> None:
    """`turned` is the share of samples at any angle. The others are nearly upright, like the pictures to come."""
    mix = [
        {"weight": round(0.96 - turned, 2), "augment_param": {"rotate": 10}},
        {"weight": turned, "augment_param": {"rotate": 180}},
        {"weight": 0.04, "source": "$DRAWINGS"},
    ]
    net.add(
        "bsds",
        "SceneData",
        top=["data", "label"],
        include={"phase": "TRAIN"},
        scene_data_param={
            "source": "$BSDS",
            "split": "train+val",
            "batch_size": batch_size,
            "mix": mix,
            "crop_sizes": 8,
            # Near the share of annotators who drew a boundary within a pixel or two.
            "label": ["OBJECT_BOUNDARIES"],
            "spread": 1.5,
            "spread_each": True,
        },
        augment_param={
            "crop_size": 320,
            "flip": True,
            "scale": {"min": scales[0], "max": scales[1]},
            "stretch": {"min": 0.8, "max": 1.25},
            "brightness": 0.05,
            "contrast": {"min": -0.3, "max": 0.3},
            "color": {"min": 0.85, "max": 1.15},
            "saturation": {"min": 0.4, "max": 1.4},
            "photometric_share": 0.8,
        },
    )


def _loss(net: Draft, name: str, logits: str, label: str, **settings: Any) -> None:
    skipping = {"ignore_label": 255, "normalization": "VALID"}
    net.add(name, "SigmoidCrossEntropyLoss", logits, label, loss_param=skipping, include={"phase": "TRAIN"}, **settings)


def _solver(net: str, **fields: Any) -> str:
    common = {"type": "AdamW", "momentum": 0.9, "momentum2": 0.99, "lr_policy": "cosine", "warmup_share": 0.04}
    reporting = {"precision": "fast", "random_seed": 1, "display": 200, "average_loss": 200, "cuda_graph": True}
    settings: dict[str, Any] = common | fields | reporting
    return message_text(pb.SolverParameter, net=net, **settings)


def files() -> dict[str, object]:
    deploy = _draft("edges", "", "edges", "Object boundaries in a picture: small, fast, and better than HED")
    _picture(deploy)
    logits = _student(deploy)
    deploy.note("The logits estimate a share of annotators, low for most true boundaries. This brightens them.")
    deploy.add("edges", "Sigmoid", deploy.add("contrast", "Power", logits, scale=1.25, shift=2.2))

    teacher = _draft("edges teacher", "Needs --plugin transformer.py.", "teacher/edges")
    _picture(teacher, include={"phase": "TEST"})
    _bsds(teacher, 8, (0.75, 1.4), turned=0.3)
    logits = _teacher(teacher)
    teacher.add("teacher/edges", "Sigmoid", logits, include={"phase": "TEST"})
    _loss(teacher, "loss", logits, "label")

    train = _draft("edges", "", "logits")
    _bsds(train, 8, (0.75, 1.5), turned=0.4)
    _loss(train, "loss", _student(train, 0.4), "label")

    distil = _draft("edges", "The student beside its frozen teacher. Needs --plugin transformer.py.", "logits")
    _bsds(distil, 16, (0.6, 1.6), turned=0.5)
    taught, logits = distil.add("teacher/edges", "Sigmoid", _teacher(distil)), _student(distil, 0.5)
    distil.note()
    _loss(distil, "teacher_loss", logits, taught)
    _loss(distil, "label_loss", logits, "label", loss_weight=[0.2])

    return {
        "deploy.prototxt": deploy,
        "train.prototxt": train,
        "teacher.prototxt": teacher,
        "distil.prototxt": distil,
        "solver.prototxt": _solver("train.prototxt", base_lr=2e-3, weight_decay=0.05, max_iter=8000, average_share=0.2),
        "teacher_solver.prototxt": _solver("teacher.prototxt", base_lr=2e-5, weight_decay=0.05, max_iter=2000),
        "distil_solver.prototxt": _solver(
            "distil.prototxt", base_lr=3e-3, weight_decay=0.03, max_iter=10000, freeze=["teacher/*"]
        ),
    }
