"""The settings of a fine-tuning run. They suit any network, so none is looked up by its name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.finetuning.network import MapNetwork
from caffe_compat.net import Net
from caffe_compat.schema.messages import pb
from caffe_compat.training.settings import RunSettings

# The share of its own size by which a blob may change in one step.
RATE = 0.002
_CROP, _BATCH = 320, 2
# Layers before the first blob of this stride stay as they are. They take most of the time, and gain least.
_FIRST_LEARNED_STRIDE = 16
_SMALLEST_SIZE = 1e-3  # so that blobs of zeros learn too
_AUGMENTATION = {
    "flip": True,
    "rotate": 10,
    "scale": {"min": 0.75, "max": 1.35},
    "stretch": {"min": 0.85, "max": 1.18},
    "brightness": 0.05,
    "contrast": {"min": -0.2, "max": 0.2},
    "color": {"min": 0.8, "max": 1.2},
    "saturation": {"min": 0.4, "max": 1.4},
    "photometric_share": 0.7,
}


def run_settings(
    network: MapNetwork,
    scenes: dict[str, Any],
    sizes: Sequence[tuple[int, ...]],
    device: str | None,
    **fields: Any,
) -> RunSettings:
    """`scenes` says where the SceneData layer reads pictures of these `sizes`. `fields` are the solver's."""
    info = network.info
    height, width = (info.height, info.width) if info.height else np.minimum(np.median(sizes, 0), _CROP).astype(int)
    varies = not info.height and min(height, width) >= 96
    net = network.for_training(
        scenes | {"batch_size": _BATCH, "redraws": 2, "crop_sizes": 8 if varies else 1},
        _AUGMENTATION | {"crop_height": height, "crop_width": width},
    )
    solver = pb.SolverParameter(
        net_param=net,
        freeze=_early_layers(network),
        type="AdamW",
        momentum2=0.99,
        lr_policy="cosine",
        warmup_share=0.05,
        average_loss=20,
        snapshot_prefix=str(Path(scenes["source"]) / "snapshot"),  # for SIGHUP
        **fields,
    )
    # The dialect has been applied already.
    return RunSettings(solver, network.net.definition.origin, dialect="bvlc", device=device)


def _early_layers(network: MapNetwork) -> list[str]:
    """None of a network that is shallow, or in which nothing else would learn."""
    net = network.net
    steps = [step for step, _ in net.plan([network.output]) if step.layer.blobs]
    for index, step in enumerate(steps):
        if (grids := net.grids[step.tops[0]]) and grids[0].step >= _FIRST_LEARNED_STRIDE:
            later = {each.layer for each in steps[index:]}
            learns = any(param.lr_mult for param in net.params if param.layer in later)
            before = (each.layer for each, _ in net.plan(step.bottoms) if each.layer.blobs and each.layer not in later)
            return [layer.spec.name for layer in before] if learns else []
    return []


def make_rates_relative(net: Net) -> None:
    """Give each blob that learns a rate in proportion to its size, in place of multipliers that were meant for SGD.

    Blobs differ a thousandfold in size between networks, and within HED, so no one absolute rate would do.
    """
    learning = [param for param in net.params if param.lr_mult]
    if not learning:
        raise CaffeCompatError(f"{net.definition.origin}: has no weights that learn by gradient descent")
    for param in learning:
        param.lr_mult = max(param.tensor.detach().square().mean().sqrt().item(), _SMALLEST_SIZE)
