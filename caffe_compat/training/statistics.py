"""Measuring normalisation statistics anew, for weights that are final."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from caffe_compat.converters.weights.fitting import weighted_layers
from caffe_compat.converters.weights.stored import Blob
from caffe_compat.layers.base import Layer
from caffe_compat.net import Net
from caffe_compat.schema.messages import pb
from caffe_compat.training.progress import with_progress

logger = logging.getLogger(__name__)

_SEGNET_EPSILON = 1e-9


def uses_batch_statistics(layer: Layer) -> bool:
    spec = layer.spec
    if spec.type == "BatchNorm":
        settings = spec.batch_norm_param
        return not (settings.use_global_stats if settings.HasField("use_global_stats") else spec.phase == pb.TEST)
    return bool(spec.type == "BN" and spec.bn_param.bn_mode == spec.bn_param.LEARN)


@torch.no_grad()
def measured_blobs(
    net: Net, batches: Iterable[Mapping[str, Tensor]], count: int, types: Iterable[str]
) -> dict[str, list[Blob]]:
    """The blobs for inference of the layers of those `types` that normalise by their batch.

    BatchNorm gets the mean over the `count` batches of their means and variances. The SegNet fork's BN has no place for
    those, so they are folded into its scale and shift, which is what its INFERENCE mode expects.
    """
    layers = {key: layer for key, layer in weighted_layers(net).items() if layer.spec.type in types}
    layers = {key: layer for key, layer in layers.items() if uses_batch_statistics(layer)}
    if not layers:
        return {}
    logger.info(
        "Measuring the statistics of %d normalisation layers on %d batches (statistics_iter)", len(layers), count
    )
    seen: dict[Layer, list[Tensor]] = {layer: [] for layer in layers.values()}

    def note(layer: Any, bottoms: tuple[Tensor, ...]) -> None:
        values = bottoms[0].float() if bottoms[0].ndim > 1 else bottoms[0].float()[:, None]
        unbiased = layer.spec.type == "BatchNorm" and values.numel() > values.shape[1]
        seen[layer].append(torch.stack(torch.var_mean(values, [0, *range(2, values.ndim)], correction=int(unbiased))))

    hooks = [layer.register_forward_pre_hook(note) for layer in seen]
    tops = [layer.spec.top[0] for layer in seen]
    try:
        for batch in with_progress(batches, count, "Measuring statistics"):
            net.run(batch, tops)
    finally:
        for hook in hooks:
            hook.remove()
    return {key: _blobs(layer, *torch.stack(seen[layer]).mean(0)) for key, layer in layers.items() if seen[layer]}


def _blobs(layer: Layer, variance: Tensor, mean: Tensor) -> list[Blob]:
    if layer.spec.type == "BatchNorm":
        values = [mean, variance, torch.ones(1)]
    else:
        scale = layer.blobs[0].flatten() / (variance + _SEGNET_EPSILON).sqrt()
        values = [scale, layer.blobs[1].flatten() - mean * scale]
    return [value.reshape(blob.shape).cpu().numpy() for value, blob in zip(values, layer.blobs, strict=True)]
