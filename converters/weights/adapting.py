"""Changes that weights need before they fit a particular network."""

import logging
import re
from dataclasses import replace

import numpy as np

from caffe_compat.converters.weights.normalisation import IMAGENET, Colours, refolded
from caffe_compat.converters.weights.stored import Blob, Weights, layer_keys
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.media.inputs import is_picture, mean_and_scale
from caffe_compat.net import Net, Step
from caffe_compat.schema.messages import Message, enum_name
from caffe_compat.schema.shapes import show_shape
from caffe_compat.schema.usage import complete_model_info

logger = logging.getLogger(__name__)


def weighted_steps(net: Net) -> dict[str, Step]:
    """The steps whose layers have blobs, under the keys that `Weights` uses."""
    steps = [step for step in net.steps if step.layer.blobs]
    return dict(zip(layer_keys(step.layer.spec.name for step in steps), steps, strict=True))


def adapted(weights: Weights, net: Net) -> Weights:
    """`weights` under the network's names, and an ImageNet trunk with the network's preprocessing folded in."""
    readers = {step.layer.spec.name: step.layer for step in net.steps}
    stored = {key: readers[key].fit_stored(blobs) if key in readers else blobs for key, blobs in weights.blobs.items()}
    weights, steps = replace(weights, blobs=stored), weighted_steps(net)
    if all(re.fullmatch(r"layers\.\d+\.blobs", key) and key not in steps for key in weights.blobs):
        keys = {id(step): key for key, step in steps.items()}  # from torch.save(net.state_dict())
        names = {f"layers.{index}.blobs": keys[id(step)] for index, step in enumerate(net.steps) if id(step) in keys}
        return replace(weights, blobs={names.get(key, key): blobs for key, blobs in weights.blobs.items()})
    first = weights.imagenet_layer
    if first not in steps or not first:
        return weights
    _require_torchvision_strides(weights, steps)
    if (colours := input_colours(net, steps[first])) is None:
        logger.warning("%s: layer %r must be given RGB, normalised as for ImageNet in PyTorch", weights.origin, first)
    else:
        weights = refolded(weights, first, IMAGENET, colours)
    blobs = dict(weights.blobs)
    for key, step in steps.items():  # a convolution before a BatchNorm has a bias only in some networks
        if step.layer.convolves() and len(step.layer.blobs) == 2 and len(blobs.get(key, ())) == 1:
            blobs[key] = [*blobs[key], np.zeros(len(step.layer.blobs[1]), np.float32)]
    return replace(weights, blobs=blobs, imagenet_layer="")


def input_colours(net: Net, step: Step) -> Colours | None:
    """How the colours that `step` reads first are prepared. None if they come from no input of three channels."""
    blob = _input_behind(net, step)
    if blob is None or net.inputs[blob][1:2] != (3,):
        return None
    for info in model_info(net).input:
        order = enum_name(info, "channels")
        if info.name == blob and is_picture(info) and order != "GREY" and not info.mean_file:
            with located(net.definition.origin):
                return Colours(order, *mean_and_scale(info))
    return None


def model_info(net: Net) -> Message:
    """The network's `model_info`, with the defaults filled in."""
    return complete_model_info(net.definition, [step.layer.spec for step in net.steps], net.inputs)


def widened(weights: Weights, net: Net, donor: Weights | None = None) -> Weights:
    """Each first convolution with as many input channels as the network has there.

    More channels keep the stored filters and add the `donor`'s, or zeros, so that the result is unchanged at first.
    Fewer channels share the sum of the stored filters, so that a grey input gives the same result.
    """
    blobs = dict(weights.blobs)
    for key, step in weighted_steps(net).items():
        if not step.layer.convolves() or key not in blobs or _input_behind(net, step) is None:
            continue
        (stored, *rest), wanted = blobs[key], tuple(step.layer.blobs[0].shape)
        if stored.shape == wanted or (stored.shape[:1], stored.shape[2:]) != (wanted[:1], wanted[2:]):
            continue
        if wanted[1] < stored.shape[1]:
            filters, how = np.repeat(stored.sum(1, keepdims=True) / wanted[1], wanted[1], 1), "each with an equal share"
        else:
            added = np.zeros(wanted, np.float32) if donor is None else _filters_of(donor, key, wanted)
            filters = np.concatenate([stored, added[:, stored.shape[1] :]], 1)
            how = f"the new ones from {donor.origin}" if donor else "the new ones with zeros"
        logger.info("Layer %r goes from %d input channels to %d, %s", key, stored.shape[1], wanted[1], how)
        blobs[key] = [filters, *rest]
    return replace(weights, blobs=blobs)


def _filters_of(donor: Weights, key: str, shape: tuple[int, ...]) -> Blob:
    if key not in donor.blobs or donor.blobs[key][0].shape != shape:
        raise CaffeCompatError(f"{donor.origin}: has no layer {key!r} with filters of {show_shape(shape)}")
    return donor.blobs[key][0]


def _input_behind(net: Net, step: Step) -> str | None:
    """The input that supplies the step's first channels, straight or through layers that keep their values' meaning."""
    blob = step.bottoms[0] if step.bottoms else None
    position = next(index for index, other in enumerate(net.steps) if other is step)
    for earlier in reversed(net.steps[:position]):
        if blob in earlier.tops and earlier.bottoms:
            if earlier.layer.preserves != "values":
                return None
            blob = earlier.bottoms[0]
    return blob if blob in net.inputs else None


def _require_torchvision_strides(weights: Weights, steps: dict[str, Step]) -> None:
    """The original ResNet-50 has the same shapes as torchvision's, and would quietly give wrong results."""
    for key, step in steps.items():
        bottleneck = key.endswith("_branch2a") and key.removesuffix("a") + "c" in weights.blobs
        if bottleneck and max(step.layer.spec.convolution_param.stride, default=1) > 1:
            raise CaffeCompatError(
                f"{weights.origin}: these weights were trained with each block's stride on its 3x3 convolution, but "
                f"the network has it on {key!r}; move `stride` to the branch2b layers"
            )
