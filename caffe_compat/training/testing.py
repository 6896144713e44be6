"""Scoring a network on its own data layers."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from caffe_compat.net import laid_out
from caffe_compat.training.iteration import arithmetic, lower_precision
from caffe_compat.training.nets import FedNet

logger = logging.getLogger(__name__)

# A longer output is a map or a feature, and is summed up by its mean.
_LONGEST_LISTED = 1000


@dataclass(frozen=True)
class Scores:
    """Means over the batches. An output of several values gives "name[0]", "name[1]" and so on."""

    loss: float
    outputs: dict[str, float]


@torch.no_grad()
def score(fed: FedNet, batches: int, precision: str = "exact", inputs: Mapping[str, Tensor] | None = None) -> Scores:
    """`inputs` are the blobs that no data layer supplies."""
    net, device = fed.net, fed.feed.device
    listed = {
        name for name in net.outputs if len(net.shapes[name]) <= 1 and math.prod(net.shapes[name]) <= _LONGEST_LISTED
    }
    loss, sums = torch.zeros((), dtype=torch.float64, device=device), dict[str, Tensor]()
    with arithmetic(precision, device), lower_precision(precision, device):
        for _ in range(batches):
            blobs, terms = net.run_with_losses(laid_out(fed.feed.prepare({**(inputs or {}), **fed.feed.read()})))
            loss += sum(terms.values())
            for name, blob in blobs.items():
                sums[name] = sums.get(name, 0) + (blob if name in listed else blob.float().mean()).double().flatten()
    outputs = {
        name if len(values) == 1 else f"{name}[{index}]": value / batches
        for name, values in sums.items()
        for index, value in enumerate(values.tolist())
    }
    return Scores(loss.item() / max(batches, 1), outputs)
