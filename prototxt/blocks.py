"""Pieces that several networks share. The trunks have the layer names that converted ImageNet weights get."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.converters.weights.trunk_names import RESNET_BLOCKS, VGG16_CONVOLUTIONS, resnet_block, resnet_norms
from caffe_compat.prototxt.draft import Draft

# For a `model_info` input. ImageNet trunks see exactly what they were trained on.
IMAGENET_INPUT = {
    "role": "IMAGE",
    "channels": "RGB",
    "mean": [123.675, 116.28, 103.53],
    "scale": [0.017124753, 0.017507003, 0.017429194],
}
HED_MEAN = [104.00699, 116.66877, 122.67892]
# EfficientNet-Lite0 after its first block: (channels, kernel, stride, blocks) for each stage.
_LITE0_STAGES = ((24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 2, 3), (112, 5, 1, 3), (192, 5, 2, 4))


def imagenet_blob(picture: NDArray[Any]) -> NDArray[np.float32]:
    """An RGB picture as the (3, H, W) input of an ImageNet trunk."""
    values = (picture - np.array(IMAGENET_INPUT["mean"])) * IMAGENET_INPUT["scale"]
    return np.asarray(values.transpose(2, 0, 1), np.float32)


def adamw(base_lr: float, weight_decay: float) -> dict[str, Any]:
    """Solver fields for training from scratch in a few thousand iterations."""
    rule = {"type": "AdamW", "base_lr": base_lr, "momentum": 0.9, "momentum2": 0.99, "weight_decay": weight_decay}
    return rule | {"clip_gradients": 1, "lr_policy": "cosine", "warmup_iter": 100}


def conv(net: Draft, name: str, bottom: str, outputs: int, kernel: int = 3, **settings: Any) -> str:
    """A convolution that keeps the size unless it has a stride."""
    pad = kernel // 2 * settings.get("dilation", 1)
    defaults: dict[str, Any] = {"weight_filler": {"type": "msra"}} | ({"pad": pad} if pad else {})
    settings = {key: value for key, value in settings.items() if (key, value) not in (("stride", 1), ("dilation", 1))}
    return net.add(name, "Convolution", bottom, num_output=outputs, kernel_size=kernel, **defaults | settings)


def relu(net: Draft, blob: str, name: str = "") -> str:
    return net.add(name or f"{blob}_relu", "ReLU", blob, top=blob)


def batch_norm(net: Draft, blob: str, names: Sequence[str] = (), frozen: bool = False, lr_mult: float = 1) -> str:
    """BatchNorm and Scale in place, by default named BLOB_bn and BLOB_scale. `frozen` keeps the stored statistics."""
    norm, scale = names or (f"{blob}_bn", f"{blob}_scale")
    statistics: dict[str, Any] = {"use_global_stats": True} if frozen else {"moving_average_fraction": 0.95}
    net.add(norm, "BatchNorm", blob, top=blob, **statistics)
    return net.add(scale, "Scale", blob, top=blob, bias_term=True, **_rates(lr_mult, 2))


def conv_bn(net: Draft, name: str, bottom: str, outputs: int, kernel: int = 3, **settings: Any) -> str:
    return batch_norm(net, conv(net, name, bottom, outputs, kernel, **{"bias_term": False} | settings))


def conv_bn_relu(net: Draft, name: str, bottom: str, outputs: int, kernel: int = 3, **settings: Any) -> str:
    return relu(net, conv_bn(net, name, bottom, outputs, kernel, **settings))


def resnet(
    net: Draft, bottom: str, depth: int = 18, stages: int = 4, *, frozen_statistics: bool = False, lr_mult: float = 1
) -> list[str]:
    """torchvision's ResNet up to its `layer{stages}`. Gives the stem's top and each stage's, from stride 2 on."""

    def normalised(name: str, blob: str, outputs: int, kernel: int, stride: int = 1) -> str:
        conv(net, name, blob, outputs, kernel, stride=stride, bias_term=False, **_rates(lr_mult, 1))
        return batch_norm(net, name, resnet_norms(name), frozen_statistics, lr_mult)

    net.note(f"ResNet-{depth}: stem")
    tops = [relu(net, normalised("conv1", bottom, 64, 7, stride=2))]
    blob = net.add("pool1", "Pooling", tops[0], pool="MAX", kernel_size=3, stride=2, pad=1, round_mode="FLOOR")
    for stage, count in enumerate(RESNET_BLOCKS[depth][:stages], 1):
        width = 32 << stage
        for index in range(count):
            name, stride = resnet_block(stage, index, RESNET_BLOCKS[depth]), 2 if stage > 1 and not index else 1
            basic, bottleneck = (
                [(width, 3, stride), (width, 3, 1)],
                [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)],
            )
            path = basic if depth < 50 else bottleneck
            net.note(f"Block {name}")
            projects = not index and (stage > 1 or path is bottleneck)
            shortcut = normalised(f"{name}_branch1", blob, path[-1][0], 1, stride) if projects else blob
            for position, shape in enumerate(path):
                blob = normalised(f"{name}_branch2{'abc'[position]}", relu(net, blob) if position else blob, *shape)
            blob = relu(net, net.add(name, "Eltwise", shortcut, blob))
        tops.append(blob)
    return tops


def efficientnet_lite0(net: Draft, lr_mult: float = 1, activation: str = "ReLU6") -> list[str]:
    """On `data`. Gives the last top at each stride. The layers have timm's module names, so its weights load."""

    def rectified(blob: str) -> str:
        return net.add(f"{blob}_relu", activation, blob, top=blob)

    def unit(block: str, name: str, norm: int, bottom: str, outputs: int, kernel: int = 1, **settings: Any) -> str:
        blob = conv(net, block + name, bottom, outputs, kernel, bias_term=False, **_rates(lr_mult, 1), **settings)
        return batch_norm(net, blob, (f"{block}bn{norm}", f"{block}bn{norm}_scale"), lr_mult=lr_mult)

    net.note("EfficientNet-Lite0" + ("" if activation == "ReLU6" else f", with {activation} in place of ReLU6"))
    blob = rectified(unit("", "conv_stem", 1, "data", 32, 3, stride=2))
    blob = rectified(unit("blocks.0.0.", "conv_dw", 1, blob, 32, 3, group=32))
    blob, channels, tops = unit("blocks.0.0.", "conv_pw", 2, blob, 16), 16, []
    for stage, (outputs, kernel, stride, count) in enumerate(_LITE0_STAGES, 1):
        tops += [blob] * (stride == 2)
        for index in range(count):
            net.note(f"Block {stage}.{index}")
            block, wide = f"blocks.{stage}.{index}.", 6 * channels
            inner = rectified(unit(block, "conv_pw", 1, blob, wide))
            inner = rectified(unit(block, "conv_dw", 2, inner, wide, kernel, group=wide, stride=1 if index else stride))
            inner = unit(block, "conv_pwl", 3, inner, outputs)
            blob, channels = net.add(f"{block}sum", "Eltwise", blob, inner) if index else inner, outputs
    return [*tops, blob]


def vgg16(
    net: Draft,
    bottom: str,
    widths: Sequence[int] = (64, 128, 256, 512, 512),
    *,
    prefix: str = "",
    first_pad: int = 1,
    second_pad: int = 1,
    lr_mults: Sequence[float] = (1, 1, 1, 1, 1),
) -> list[str]:
    """VGG-16's convolutions, a stage for each of `widths`, with no pooling after the last. Gives each stage's top."""
    tops = []
    for stage, (width, count, rate) in enumerate(zip(widths, VGG16_CONVOLUTIONS, lr_mults, strict=False), 1):
        net.note(f"Stage {stage}")
        if stage > 1:
            bottom = net.add(f"{prefix}pool{stage - 1}", "Pooling", bottom, pool="MAX", kernel_size=2, stride=2)
        for index in range(1, count + 1):
            pad = (first_pad, second_pad)[index - 1] if stage == 1 else 1
            bottom = conv(net, f"{prefix}conv{stage}_{index}", bottom, width, pad=pad, **_rates(rate, 2))
            relu(net, bottom, f"{prefix}relu{stage}_{index}")
        tops.append(bottom)
    return tops


def _rates(lr_mult: float, blobs: int) -> dict[str, Any]:
    return {} if lr_mult == 1 else {"param": [{"lr_mult": lr_mult}] * blobs}
