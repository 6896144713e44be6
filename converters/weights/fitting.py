"""Putting stored weights into a network, and taking them out."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations, islice

import numpy as np
import torch

from caffe_compat.converters.weights.adapting import adapted, weighted_steps, widened
from caffe_compat.converters.weights.stored import SHARED, Blob, Weights
from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.layers.base import Layer
from caffe_compat.net import Net, Param
from caffe_compat.schema.messages import copied
from caffe_compat.schema.shapes import show_shape
from caffe_compat.schema.state import named_stages

_MOST_STAGE_TRIALS = 40


@dataclass
class Fit:
    """How a file's weights meet a network's layers, by layer name."""

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)
    # With the two sets of shapes, in words.
    mismatched: dict[str, str] = field(default_factory=dict)
    # The blobs that the file did not set.
    unset: list[Param] = field(default_factory=list)
    # BatchNorm layers with statistics but a counter of 0.
    uncounted: list[str] = field(default_factory=list)

    @property
    def is_exact(self) -> bool:
        return not (self.mismatched or self.missing or self.left_over)

    @property
    def problems(self) -> list[str]:
        """What the user must be told."""
        found = []
        if self.mismatched:
            shapes = (f"{name!r} ({how})" for name, how in self.mismatched.items())
            found.append(f"wrong shape for layer {listing(shapes, 3)}")
        if self.missing:
            found.append(f"no weights for layer {listing(map(repr, self.missing))}")
        if self.left_over:
            found.append(f"weights left over for layer {listing(map(repr, self.left_over))}")
        if self.uncounted:
            found.append(
                f"BatchNorm {listing(map(repr, self.uncounted), 3)} has statistics but a counter of 0, so they are "
                "ignored, as in BVLC Caffe. If the weights are from NVCaffe, set each such layer's third blob to 1"
            )
        return found

    def __str__(self) -> str:
        return "; ".join([f"{len(self.loaded)} layers loaded", *self.problems])


def weighted_layers(net: Net) -> dict[str, Layer]:
    """The layers that have blobs, under the keys that `Weights` uses."""
    return {key: step.layer for key, step in weighted_steps(net).items()}


def parameters_of(layer: Layer) -> list[torch.nn.Parameter]:
    """Its blobs themselves, where `layer.blobs` may show a shared one in another shape."""
    return [layer.blobs.get_parameter(str(index)) for index in range(len(layer.blobs))]


def weights_of(net: Net) -> Weights:
    """The network's weights. On a CPU the arrays share its memory."""
    layers = weighted_layers(net)
    blobs = {key: [blob.detach().float().cpu().numpy() for blob in layer.blobs] for key, layer in layers.items()}
    return Weights(blobs, net.definition.origin, {step.layer.spec.name: step.layer.spec.type for step in net.steps})


def apply_weights(net: Net, weights: Weights, partial: bool = False, widen: bool | Weights = False) -> Fit:
    """Copy `weights` into `net`. Unless `partial`, they must cover it exactly, or nothing is changed.

    With `widen`, a first convolution may have another number of input channels. The filters of added channels are
    zeros, or those of the weights given as `widen`.
    """
    weights = adapted(weights, net)
    if widen:
        weights = widened(weights, net, None if widen is True else widen)
    fit, copies = _matched(net, weights)
    if not partial and (error := misfit(net, weights, fit)):
        raise error
    for tensor, blob in copies.items():
        tensor.detach().copy_(torch.from_numpy(blob.copy()).reshape(tensor.shape))
    return fit


def _matched(net: Net, weights: Weights) -> tuple[Fit, dict[torch.Tensor, Blob]]:
    """How the weights fit, and the stored values for each of the network's blobs that has any."""
    layers = weighted_layers(net)
    fit, copies = Fit(), dict[torch.Tensor, Blob]()
    for key, layer in layers.items():
        stored = weights.blobs.get(key)
        if stored is None:
            continue
        padded = zip(parameters_of(layer), layer.blobs, [*stored, *[SHARED] * len(layer.blobs)], strict=False)
        given = [(tensor, seen, blob) for tensor, seen, blob in padded if blob.size or tensor not in copies]
        if len(stored) <= len(layer.blobs) and all(_same_shape(blob, seen) for _, seen, blob in given):
            if not all(np.isfinite(blob).all() for blob in stored):
                raise CaffeCompatError(f"{weights.origin}: layer {key!r} has NaN or infinite weights")
            fit.loaded.append(key)
            if layer.ignores_stored(stored):
                fit.uncounted.append(key)
            copies |= {tensor: blob for tensor, _, blob in given}
        else:
            theirs, ours = (" and ".join(show_shape(blob.shape) for blob in blobs) for blobs in (stored, layer.blobs))
            fit.mismatched[key] = f"{theirs} in the file, {ours} in the network"
    absent = (key for key in layers if key not in weights.blobs and not is_spelt_out(layers[key]))
    fit.missing = [key for key in absent if any(blob not in copies for blob in parameters_of(layers[key]))]
    # A layer of another phase or stage of the same prototxt is no stranger.
    elsewhere = {spec.name for spec in net.definition.proto.layer} - {step.layer.spec.name for step in net.steps}
    fit.left_over = [key for key in weights.blobs if key not in layers and key not in elsewhere]
    fit.unset = [param for param in net.params if param.tensor not in copies]
    return fit, copies


def misfit(net: Net, weights: Weights, fit: Fit) -> CaffeCompatError | None:
    """The error for weights that do not cover the network exactly."""
    if fit.is_exact:
        return None
    hint = suggest(fit.missing[0], fit.left_over) if fit.missing else ""
    if choices := _fitting_stages(net, weights):
        options = (" ".join(f"--stage {name}" for name in stages) or "no --stage" for stages in choices)
        hint, advice = "", f"They fit with {' or with '.join(options)}: give the stages that they were trained with"
    elif fit.loaded:
        advice = "To load what fits and leave the rest untrained, use --partial (partial=True)"
    else:
        advice = "No layer fits: name the prototxt that they belong to with --model"
    return CaffeCompatError(
        f"{weights.origin} does not fit {net.definition.origin}: {'; '.join(fit.problems)}.{hint} {advice}"
    )


def _fitting_stages(net: Net, weights: Weights) -> list[list[str]]:
    """The choices of stages nearest to the network's own with which the weights cover it exactly."""
    known, proto = named_stages(net.definition.proto), copied(net.definition.proto)
    for count in range(1, min(len(known), 3) + 1):
        found = []
        for switched in islice(combinations(known, count), _MOST_STAGE_TRIALS):
            proto.state.CopyFrom(net.state)
            proto.state.stage[:] = stages = sorted(set(net.state.stage).symmetric_difference(switched))
            with suppress(CaffeCompatError):  # not all stages go together
                other = Net(replace(net.definition, proto=proto), None, fill=False, lenient=True)
                if _matched(other, weights)[0].is_exact:
                    found.append(stages)
        if found:
            return found
    return []


def is_spelt_out(layer: Layer) -> bool:
    """Whether the prototxt itself gives the weights, as FlowNet's do for the convolution that scales the flow."""
    return bool(layer.spec.blobs or layer.spec.convolution_param.weight_filler.diag_val)


def _same_shape(stored: Blob, blob: torch.Tensor) -> bool:
    """Axes of length 1 do not count, as forks differ in them. But a 1x3 kernel is no 3x1, nor are inputs outputs."""
    theirs, ours = stored.shape, tuple(blob.shape)
    if len(theirs) == len(ours) and (theirs[:2] == ours[:2] or theirs[2:] == ours[2:]):
        return theirs == ours
    return [size for size in theirs if size != 1] == [size for size in ours if size != 1]
