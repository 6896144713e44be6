"""Replaying whole iterations as CUDA graphs. Small networks otherwise spend their time in Python and in launches."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from caffe_compat.backends.cuda_graphs import EAGER_RUNS, Replayer, shapes_of
from caffe_compat.net import Net
from caffe_compat.training.iteration import Iteration, mean_of_passes, seed_layers

logger = logging.getLogger(__name__)

Batches = Sequence[Mapping[str, Tensor]]

_MAX_GRAPHS = 32
_MAX_SHAPES = 1000


def can_replay(net: Net, vouched: bool) -> bool:
    """A replay skips all Python. Our own layers are known not to need it, and the user may vouch for others."""
    layers = [step.layer for step in net.steps]
    safe = all(layer.can_replay() or (vouched and not layer.built_in) for layer in layers)
    return safe and not net.definition.proto.debug_info


@dataclass
class _RecordedPass:
    """Each pass is a graph of its own, because a seed can be set only between replays."""

    graph: torch.cuda.CUDAGraph
    inputs: Mapping[str, Tensor]
    output: Tensor

    def replay(self, batch: Mapping[str, Tensor]) -> Tensor:
        for name, blob in batch.items():
            self.inputs[name].copy_(blob, non_blocking=True)
        self.graph.replay()
        return self.output.clone()


class IterationReplayer(Replayer[list[_RecordedPass]]):
    """Calls `iterate`, or replays it once the same shapes keep coming. Where recording fails, it goes on calling."""

    def __init__(self, iterate: Iteration, device: torch.device) -> None:
        super().__init__(device)
        self.iterate = iterate

    def __call__(self, batches: Batches, seeds: Sequence[int]) -> Tensor:
        shapes = shapes_of(*batches)
        has_room = len(self.recordings) < _MAX_GRAPHS and len(self.seen) < _MAX_SHAPES
        if has_room and (runs := self.count(shapes)):
            moved = [{name: blob.to(self.device, copy=True) for name, blob in batch.items()} for batch in batches]
            # The first run lets libraries set themselves up, and the second shows if anything waits for the device.
            if runs <= EAGER_RUNS:
                return self._rehearse(moved, seeds, watched=runs == EAGER_RUNS)
            self.record(shapes, partial(self._record, moved))
        if shapes not in self.recordings:
            return self.iterate(batches, seeds)
        values = []
        for recorded, batch, seed in zip(self.recordings[shapes], batches, seeds, strict=True):
            seed_layers(self.device, seed)
            values.append(recorded.replay(batch))
        return mean_of_passes(values)

    def _rehearse(self, batches: Batches, seeds: Sequence[int], watched: bool) -> Tensor:
        """A real iteration, on the stream that will record."""
        torch.cuda.synchronize(self.device)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self.stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn" if watched else "default")
            try:
                values = self.iterate(batches, seeds)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize(self.device)
        for warning in caught:
            if "called a synchronizing" in str(warning.message) and not self.gave_up:
                self.give_up(f"{warning.filename}:{warning.lineno} waits for the GPU")
        return values

    def _record(self, inputs: Batches) -> list[_RecordedPass]:
        """Recording computes nothing, so a failure leaves the weights as they were."""
        passes = []
        for number, batch in enumerate(inputs):
            graph, output = self.capture(partial(self.iterate.run_pass, inputs, number))
            passes.append(_RecordedPass(graph, batch, output))
        logger.info("Replaying iterations as a CUDA graph")
        return passes
