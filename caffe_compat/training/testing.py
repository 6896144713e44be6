"""Scoring a network on its own data layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from caffe_compat.errors import located
from caffe_compat.layers.index_guard import DeferredChecks
from caffe_compat.net import laid_out
from caffe_compat.schema.shapes import Shape
from caffe_compat.training.iteration import arithmetic, lower_precision
from caffe_compat.training.nets import FedNet
from caffe_compat.training.progress import with_progress

# A longer output is a map or a feature, and is summed up by its mean.
_LONGEST_LISTED = 1000


@dataclass(frozen=True)
class Scores:
    """Means over the batches. An output of several values gives "name[0]", "name[1]" and so on."""

    loss: float
    outputs: dict[str, float]


@torch.no_grad()
def score(fed: FedNet, batches: int, precision: str = "exact", inputs: Mapping[str, Tensor] | None = None) -> Scores:
    """As in Caffe, the outputs are the blobs that no layer reads. `inputs` are those that no data layer supplies."""
    net, device, inputs = fed.net, fed.feed.device, inputs or {}
    wanted = [name for name in net.unused if name in net.outputs or name in fed.feed.shapes]
    listed = {name for name in wanted if _is_short_list(net.shapes[name])}
    loss, sums = torch.zeros((), dtype=torch.float64, device=device), dict[str, Tensor]()
    checks = DeferredChecks()
    with arithmetic(precision, device), lower_precision(precision, device), checks.collecting():
        for _ in with_progress(range(batches), batches, "Testing"):
            blobs, terms = net.run_with_losses(laid_out(fed.feed.prepare({**inputs, **fed.feed.read()})), wanted)
            loss += sum(terms.values())
            for name, blob in blobs.items():
                sums[name] = sums.get(name, 0) + (blob if name in listed else blob.float().mean()).double().flatten()
    with located(net.definition.origin):
        checks.check()
    outputs = {
        name if len(values) == 1 else f"{name}[{index}]": value / batches
        for name, values in sums.items()
        for index, value in enumerate(values.tolist())
    }
    return Scores(loss.item() / max(batches, 1), outputs)


def _is_short_list(shape: Shape) -> bool:
    """Older layers, such as the SegNet fork's Accuracy, give a list the shape Nx1x1x1."""
    return math.prod(shape[1:]) == 1 and math.prod(shape) <= _LONGEST_LISTED
