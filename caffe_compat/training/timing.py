"""How long each layer takes, forwards and backwards."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from caffe_compat.net import laid_out
from caffe_compat.training.iteration import arithmetic, lower_precision
from caffe_compat.training.nets import FedNet
from caffe_compat.training.progress import with_progress


@dataclass
class LayerTime:
    """Mean milliseconds."""

    name: str
    type: str
    forward: float = 0.0
    backward: float = 0.0


def time_layers(fed: FedNet, iterations: int, precision: str = "exact") -> list[LayerTime]:
    """Each layer is timed alone, after one pass that does not count. Inputs that no data layer supplies are zeros."""
    warm_up, rows = (
        [LayerTime(step.layer.spec.name, step.layer.spec.type) for step in fed.net.steps] for _ in range(2)
    )
    with arithmetic(precision, fed.feed.device):
        _time_pass(fed, precision, warm_up, 1)
        for _ in with_progress(range(iterations), iterations, "Timing"):
            _time_pass(fed, precision, rows, iterations)
    return rows


def _time_pass(fed: FedNet, precision: str, rows: list[LayerTime], passes: int) -> None:
    """Add this pass's share of the means to `rows`."""
    net, device = fed.net, fed.feed.device

    @contextmanager
    def timed(row: LayerTime, direction: str) -> Iterator[None]:
        began = synchronized_time(device)
        yield
        setattr(row, direction, getattr(row, direction) + 1000 * (synchronized_time(device) - began) / passes)

    blobs = {name: torch.zeros(shape, device=device) for name, shape in net.inputs.items()}
    readers = (row for row, step in zip(rows, net.steps, strict=True) if fed.feed.shapes.keys() & {*step.tops})
    with timed(next(readers, LayerTime("", "")), "forward"):
        blobs = laid_out(blobs | next(fed.feed))
    for row, step in zip(rows, net.steps, strict=True):
        if step.layer.is_source:
            continue
        bottoms = [blobs[name].detach().requires_grad_(blobs[name].requires_grad) for name in step.bottoms]
        with lower_precision(precision, device), timed(row, "forward"):
            tops = net.run_step(step, bottoms)
        blobs.update(zip(step.tops, tops, strict=True))
        if learning := [top for top in tops if top.requires_grad]:
            inputs = [tensor for tensor in (*bottoms, *step.layer.parameters()) if tensor.requires_grad]
            gradients = [torch.ones_like(top) for top in learning]
            with timed(row, "backward"):
                torch.autograd.grad(learning, inputs, gradients, allow_unused=True)


def synchronized_time(device: torch.device) -> float:
    """The clock in seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
