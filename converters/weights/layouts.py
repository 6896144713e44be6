"""What a state dict calls each blob.

- `caffe`: LAYER.weight and LAYER.bias, or LAYER.0, LAYER.1 ... for a layer with more blobs.
- `torchvision`: the ResNets and VGGs of torchvision and timm, whole or cut short.
- `pytorch-hed`: the checkpoints of sniklaus/pytorch-hed.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from caffe_compat.converters.weights.stored import Blob, Weights, numbered_blobs
from caffe_compat.converters.weights.trunk_names import RESNET_BLOCKS, VGG16_CONVOLUTIONS, resnet_block, resnet_norms
from caffe_compat.errors import CaffeCompatError, listing, suggest

LAYOUTS = ("caffe", "torchvision", "pytorch-hed")

State = dict[str, Blob]
# A torch module's name, and the Caffe layer that it is; for a BatchNorm2d, the BatchNorm and the Scale layer.
Names = dict[str, tuple[str, ...]]

_BLOB_NAMES = ("weight", "bias")
_STATISTICS = ("running_mean", "running_var")
_HED_STAGES = ("One", "Two", "Thr", "Fou", "Fiv")
_TIMM_CLASSIFIER = {"pre_logits.fc1": ("fc6",), "pre_logits.fc2": ("fc7",), "head.fc": ("fc8",)}


def from_state(state: State, layout: str | None = None) -> Weights:
    """With no `layout`, the keys tell which it is. Modules that a layout does not know keep their names."""
    if layout is None and all(key.startswith("module.") for key in state):  # saved from DataParallel
        state = {key.removeprefix("module."): blob for key, blob in state.items()}
    modules: defaultdict[str, State] = defaultdict(dict)
    for key, blob in state.items():
        module, dot, part = key.rpartition(".")
        if not dot or not (part in _BLOB_NAMES + _STATISTICS or re.fullmatch("[0-9]{1,6}", part)):
            module, part = key, "0"  # a bare parameter
        modules[module][part] = blob
    names, first = _recognised(modules) if layout is None else ({}, "")
    weights = Weights({}, imagenet_layer=first)
    for module in [*(name for name in names if name in modules), *(name for name in modules if name not in names)]:
        parts = modules[module]
        layer, *scale = names.get(module, (module,))
        if parts.keys() >= set(_STATISTICS):
            weights.blobs[layer] = [*map(parts.pop, _STATISTICS), np.ones(1, np.float32)]
            layer = scale[0] if scale else f"{layer}_scale"
        if module in names and module in _TIMM_CLASSIFIER and np.ndim(parts.get("weight", 0)) == 4:
            parts["weight"] = parts["weight"].reshape(len(parts["weight"]), -1)
        if parts.keys() & set(_STATISTICS):
            raise CaffeCompatError(f"{module!r} has only one of running_mean and running_var")
        if parts:
            numbers = (_BLOB_NAMES.index(part) if part in _BLOB_NAMES else int(part) for part in parts)
            weights.blobs[layer] = numbered_blobs(dict(zip(numbers, parts.values(), strict=True)))
    if "score-dsn5" in weights.blobs and names:
        weights.blobs |= _hed_upsampling()
    return weights


def to_state(weights: Weights, layout: str = "caffe") -> State:
    """The reverse of `from_state`. Another library's layout takes only the layers that it has a name for."""
    if layout not in LAYOUTS:
        raise CaffeCompatError(f"no layout {layout!r}; there are {listing(LAYOUTS)}.{suggest(layout, LAYOUTS)}")
    stored = weights.blobs
    if layout == "caffe":
        names: Names = {key: (key,) for key in stored}
    elif layout == "pytorch-hed":
        names = _hed_names("module")
        if absent := [layer for (layer,) in names.values() if layer not in stored]:
            raise CaffeCompatError(f"pytorch-hed needs HED's layers, but there is no {listing(absent)}")
    elif "res2a_branch2a" in stored:
        names = _resnet_names(RESNET_BLOCKS[152] if "res3b1_branch2a" in stored else RESNET_BLOCKS[50])
    elif "conv1_1" in stored:
        names = dict(_vgg_names_from_layers(stored))
    else:
        raise CaffeCompatError("the torchvision layout is for networks with ResNet's or VGG's layer names")
    state: State = {}
    for module, layers in names.items():
        if not all(layer in stored for layer in layers):
            continue
        if len(layers) == 2:
            mean, variance, factor = stored[layers[0]]
            state |= {f"{module}.running_mean": mean / (factor.item() or np.inf)}
            state |= {f"{module}.running_var": variance / (factor.item() or np.inf)}
        blobs = stored[layers[-1]]
        parts = _BLOB_NAMES if len(blobs) <= 2 else range(len(blobs))
        state |= {f"{module}.{part}": blob for part, blob in zip(parts, blobs, strict=False)}
    return state


def _recognised(modules: dict[str, State]) -> tuple[Names, str]:
    """The names of a known layout, and for an ImageNet trunk its first layer."""

    def reads_colour(module: str) -> bool:
        weight = modules.get(module, {}).get("weight")
        return weight is not None and weight.ndim == 4 and weight.shape[1] == 3

    for prefix in ("module", "net"):
        if f"{prefix}VggOne.0" in modules:
            return _hed_names(prefix), ""
    if reads_colour("conv1") and {"bn1", "layer1.0.conv1"} <= modules.keys():
        deep = "layer2.6.conv1" in modules or "layer3.6.conv1" in modules
        return _resnet_names(RESNET_BLOCKS[152 if deep else 50]), "conv1"
    if reads_colour("features.0") and modules["features.0"]["weight"].shape[2:] == (3, 3):
        return dict(_vgg_names_from_modules(modules)) | _TIMM_CLASSIFIER, "conv1_1"
    return {}, ""


def _resnet_names(blocks: tuple[int, ...]) -> Names:
    pairs = [("conv1", "bn1", "conv1")]
    for stage, count in enumerate(blocks, 1):
        for index in range(count):
            module, block = f"layer{stage}.{index}", resnet_block(stage, index, blocks)
            pairs.append((f"{module}.downsample.0", f"{module}.downsample.1", f"{block}_branch1"))
            pairs += [(f"{module}.conv{n}", f"{module}.bn{n}", f"{block}_branch2{'abc'[n - 1]}") for n in (1, 2, 3)]
    names: Names = {}
    for convolution, norm, layer in pairs:
        names |= {convolution: (layer,), norm: resnet_norms(layer)}
    return names | {"fc": ("fc1000",)}


def _vgg_names(counts: Collection[int], normalised: bool) -> Iterator[tuple[str, tuple[str, ...]]]:
    position = 0
    for stage, count in enumerate(counts, 1):
        for layer in (f"conv{stage}_{index + 1}" for index in range(count)):
            yield f"features.{position}", (layer,)
            if normalised:
                yield f"features.{position + 1}", (f"{layer}_bn", f"{layer}_scale")
            position += 3 if normalised else 2
        position += 1
    yield from ((f"classifier.{3 * index}", (f"fc{6 + index}",)) for index in range(3))


def _vgg_names_from_layers(layers: Collection[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    counts = [sum(f"conv{stage}_{index}" in layers for index in range(1, 5)) for stage in range(1, 6)]
    return _vgg_names(counts, "conv1_1_scale" in layers)


def _vgg_names_from_modules(modules: Collection[str]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """A stage's convolutions are evenly spaced in `features`, and its pooling leaves a gap of one."""
    normalised, position, counts = "features.1" in modules, 0, []
    for _ in range(5):
        counts.append(0)
        while f"features.{position}" in modules:
            counts[-1] += 1
            position += 3 if normalised else 2
        position += 1
    return _vgg_names(counts, normalised)


def _hed_names(prefix: str) -> Names:
    names: Names = {}
    for stage, (word, count) in enumerate(zip(_HED_STAGES, VGG16_CONVOLUTIONS, strict=True), 1):
        names |= {f"{prefix}Vgg{word}.{2 * n + (stage > 1)}": (f"conv{stage}_{n + 1}",) for n in range(count)}
    names |= {f"{prefix}Score{word}": (f"score-dsn{stage}",) for stage, word in enumerate(_HED_STAGES, 1)}
    return names | {f"{prefix}Combine.0": ("new-score-weighting",)}


def _hed_upsampling() -> dict[str, list[Blob]]:
    """pytorch-hed interpolates where the prototxt has fixed bilinear deconvolutions."""
    from caffe_compat.layers.fillers import bilinear_kernel

    return {
        f"upsample_{stride}": [bilinear_kernel(2 * stride)[None, None].numpy(), np.zeros(1, np.float32)]
        for stride in (2, 4, 8, 16)
    }
