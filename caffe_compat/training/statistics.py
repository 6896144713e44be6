"""Measuring normalisation statistics anew, for weights that are final."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor

from caffe_compat.converters.weights.fitting import weighted_layers
from caffe_compat.converters.weights.stored import Blob
from caffe_compat.net import Net
from caffe_compat.training.progress import with_progress

logger = logging.getLogger(__name__)


@torch.no_grad()
def measured_blobs(
    net: Net, batches: Iterable[Mapping[str, Tensor]], count: int, stored: bool, folded: bool
) -> dict[str, list[Blob]]:
    """The blobs for inference of layers that normalise by their batch, from `count` batches.

    `stored` chooses the layers that have blobs for their statistics, and `folded` those that fold them into others.
    """
    layers = weighted_layers(net)
    offered = ((key, layer.statistics_meter()) for key, layer in layers.items())
    meters = {key: meter for key, meter in offered if meter and (folded if meter.folds else stored)}
    if not meters:
        return {}
    logger.info(
        "Measuring the statistics of %d normalisation layers on %d batches (statistics_iter)", len(meters), count
    )
    with ExitStack() as hooks:
        for key, meter in meters.items():
            hooks.enter_context(layers[key].register_forward_pre_hook(meter.note))
        for batch in with_progress(batches, count, "Measuring statistics"):
            net.run(batch, [layers[key].spec.top[0] for key in meters])
    pairs = {key: zip(meter.blobs(), layers[key].blobs, strict=True) for key, meter in meters.items() if meter.seen}
    return {key: [value.reshape(blob.shape).cpu().numpy() for value, blob in pairs[key]] for key in pairs}
