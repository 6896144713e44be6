"""One iteration's arithmetic: its forward and backward passes and the update."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.cpu_convolution import has_bf16
from caffe_compat.net import Net, laid_out
from caffe_compat.schema.messages import Message
from caffe_compat.tf32 import without_tf32
from caffe_compat.training.nets import FedNet, matching
from caffe_compat.training.processes import ProcessGroup
from caffe_compat.training.updates import Updater


def lower_precision(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """bf16 for the forward pass in `fast`, where the hardware has it."""
    native = torch.cuda.get_device_capability(device)[0] >= 8 if device.type == "cuda" else has_bf16()
    if precision != "fast" or not native:
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def arithmetic(precision: str, device: torch.device) -> Iterator[None]:
    """In `exact`, a GPU computes in true float32 and in a fixed order, as far as cuDNN decides."""
    if precision != "exact" or device.type != "cuda":
        yield
        return
    # Not `cudnn.flags`, which reads and sets the older TF32 flag.
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        with without_tf32(device):
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


def seed_layers(device: torch.device, seed: int) -> None:
    """Seed the one generator that Dropout and its like draw from on that device."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(seed)


def mean_of_passes(values: list[Tensor]) -> Tensor:
    return values[0] if len(values) == 1 else torch.stack(values).mean(0)


def scalar_outputs(net: Net) -> list[str]:
    """The outputs that are worth a place in a log, such as losses and accuracies."""
    return [name for name in net.outputs if all(size == 1 for size in net.shapes[name])]


def side_losses(net: Net, solver: Message) -> set[str]:
    """The tops whose losses Graduated DSN fades out."""
    if not solver.graduated_dsn:
        return set()
    tops = [top for step in net.steps for top, weight in zip(step.tops, step.loss_weights, strict=True) if weight]
    side = matching(solver.side_loss, tops, "loss top") if solver.side_loss else set(tops[:-1])
    if not side or side == set(tops):
        raise CaffeCompatError(f"{net.definition.origin}: graduated_dsn needs side losses, and a loss that stays")
    return side


class _Forward(nn.Module):
    """Inputs to the loss, as the one module that DistributedDataParallel wraps."""

    def __init__(self, net: Net, solver: Message, device: torch.device) -> None:
        super().__init__()
        self.net, self.precision, self.device = net, solver.precision, device
        self.side, self.side_weight = side_losses(net, solver), torch.ones((), device=device)
        self.reported = scalar_outputs(net)
        self.keep: tuple[str, ...] = ()
        self.kept: dict[str, Tensor] = {}

    def forward(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        with lower_precision(self.precision, self.device):
            blobs, terms = self.net.run_with_losses(laid_out(inputs), dict.fromkeys((*self.reported, *self.keep)))
        weighted = [term * self.side_weight if top in self.side else term for top, term in terms.items()]
        loss = torch.stack([term.float() for term in weighted]).sum()
        self.kept = {name: blobs[name].detach() for name in self.keep}
        reported = [loss, *(blobs[name].float().sum() for name in self.reported)]
        return loss, torch.stack([value.detach() for value in reported])


class Iteration:
    """Called with one batch for each pass, as read, it gives the mean loss and then the `reported` outputs."""

    def __init__(self, fed: FedNet, solver: Message, group: ProcessGroup) -> None:
        self.feed, self.group, device = fed.feed, group, fed.feed.device
        self.forward = _Forward(fed.net, solver, device)
        self.updater = Updater(solver, fed.net.params, device)
        self.differentiated = [param.tensor for param in fed.net.params if param.tensor.requires_grad]
        self.overwritten = [param.tensor for param in fed.net.params if param.layer.overwrites_gradients]
        self.parallel: DistributedDataParallel | None = None

    def join_processes(self) -> None:
        """All processes must call this together. Each then has the weights of the main one."""
        if self.group.size > 1 and self.updater.weights:
            warnings.filterwarnings("ignore", ".*find_unused_parameters=True was specified")
            self.parallel = DistributedDataParallel(self.forward, find_unused_parameters=True)

    def __call__(self, batches: Sequence[Mapping[str, Tensor]], seeds: Sequence[int]) -> Tensor:
        """`seeds` are for each pass's random layers."""
        values = []
        for number, seed in enumerate(seeds):
            seed_layers(self.feed.device, seed)
            values.append(self.run_pass(batches, number))
        return mean_of_passes(values)

    def run_pass(self, batches: Sequence[Mapping[str, Tensor]], number: int) -> Tensor:
        """Forward and backward on one of `batches`. The first pass clears the gradients, and the last applies them."""
        is_last = number == len(batches) - 1
        for weights in self.overwritten if number else self.differentiated:
            weights.grad = None
        with self.parallel.no_sync() if self.parallel and not is_last else nullcontext():
            loss, reported = (self.parallel or self.forward)(self.feed.prepare(batches[number]))
            if loss.requires_grad:
                loss.backward()
        if is_last:
            self.updater.apply(self.group.size)
        return cast(Tensor, reported)
