"""The processes that torchrun starts, and the device of each."""

import gc
import logging
import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, distributed

from caffe_compat.backends.devices import thread_count, torch_device
from caffe_compat.schema.messages import Message

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """The main process tests, reports and writes files."""
        return self.rank == 0

    def largest(self, *values: float) -> list[float]:
        """Each value's maximum over all processes, so that all take the same decision."""
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        return shared.tolist()

    def mean(self, values: Tensor) -> Tensor:
        """Of a tensor on the host. It replaces `values`."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values / self.size

    def broadcast(self, value: Any) -> Any:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def join_group(device: torch.device) -> ProcessGroup:
    if world_size() == 1:
        return ProcessGroup()
    if not distributed.is_initialized():
        # Imported later, by DistributedDataParallel, its default arguments would hold the group for ever.
        import_module("torch.distributed.nn")
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    return ProcessGroup(distributed.get_rank(), distributed.get_world_size())


def leave_group() -> None:
    """The group's threads end only when nothing holds it. One that outlives Python can abort the process."""
    if world_size() > 1 and distributed.is_initialized():
        gc.collect()
        distributed.destroy_process_group()


def training_device(solver: Message, asked: str | None) -> torch.device:
    """What was asked for, or else what `solver_mode` says, as far as this machine allows."""
    if asked is None and solver.solver_mode == solver.CPU:
        asked = "cpu"
    elif asked is None and solver.device_id and world_size() == 1 and torch.cuda.is_available():
        asked = f"cuda:{solver.device_id}"
    device = torch.device(torch_device(asked))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif asked is None and solver.HasField("solver_mode"):
        logger.info("solver_mode is GPU, but there is none; using the CPU")
    return device


def worker_count(solver: Message, device: torch.device) -> int:
    """A GPU leaves the cores free for reading. On a CPU the network needs them, and is slow enough for few."""
    if solver.HasField("workers"):
        return int(solver.workers)
    cores = thread_count()
    return max(min(cores - 1, 12) if device.type == "cuda" else min(cores // 4, 4), 1)
