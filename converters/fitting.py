"""Putting stored weights into a network, and taking them out."""

from dataclasses import dataclass, field

import numpy as np
import torch

from caffe_compat.converters.adapting import adapted, weighted_steps, widened
from caffe_compat.converters.stored import SHARED, Blob, Weights
from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.layers.base import Layer, show_shape
from caffe_compat.net import Net, Param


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

    @property
    def problems(self) -> list[str]:
        found = []
        if self.mismatched:
            shapes = (f"{name!r} ({how})" for name, how in self.mismatched.items())
            found.append(f"wrong shape for layer {listing(shapes, 3)}")
        if self.missing:
            found.append(f"no weights for layer {listing(map(repr, self.missing))}")
        if self.left_over:
            found.append(f"weights left over for layer {listing(map(repr, self.left_over))}")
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
    if not partial and (error := misfit(net, weights, fit)):
        raise error
    for tensor, blob in copies.items():
        tensor.detach().copy_(torch.from_numpy(blob.copy()).reshape(tensor.shape))
    return fit


def misfit(net: Net, weights: Weights, fit: Fit) -> CaffeCompatError | None:
    """The error for weights that do not cover the network exactly."""
    if not fit.problems:
        return None
    hint = suggest(fit.missing[0], fit.left_over) if fit.missing else ""
    return CaffeCompatError(
        f"{weights.origin} does not fit {net.definition.origin}: {'; '.join(fit.problems)}.{hint} "
        "To load what fits, use --partial (partial=True)"
    )


def is_spelt_out(layer: Layer) -> bool:
    """Whether the prototxt itself gives the weights, as FlowNet's do for the convolution that scales the flow."""
    return bool(layer.spec.blobs or layer.spec.convolution_param.weight_filler.diag_val)


def _same_shape(stored: Blob, blob: torch.Tensor) -> bool:
    """Legacy files give every blob four axes, with ones in front."""
    return stored.shape in (blob.shape, (1,) * (4 - blob.ndim) + blob.shape)
