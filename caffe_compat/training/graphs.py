"""Replaying whole iterations as CUDA graphs. Small networks otherwise spend their time in Python and in launches."""

import gc
import logging
import warnings
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.net import Net
from caffe_compat.training.iteration import Iteration, mean_of_passes, seed_layers

logger = logging.getLogger(__name__)

Batches = Sequence[Mapping[str, Tensor]]

# The first lets libraries set themselves up, and the second shows whether anything waits for the device.
EAGER_ITERATIONS = 2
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


class Replayer:
    """Calls `iterate`, or replays it once the same shapes keep coming. Where recording fails, it goes on calling."""

    def __init__(self, iterate: Iteration, device: torch.device) -> None:
        self.iterate, self.device = iterate, device
        self.stream = torch.cuda.Stream(device)
        # Recordings can share their working memory, as they run one at a time and their outputs are copied at once.
        self.pool = torch.cuda.graph_pool_handle()
        self.recordings: dict[Hashable, list[_RecordedPass]] = {}
        self.seen: Counter[Hashable] = Counter()
        self.gave_up = False

    def __call__(self, batches: Batches, seeds: Sequence[int]) -> Tensor:
        shapes = tuple((name, blob.shape, blob.dtype) for batch in batches for name, blob in batch.items())
        if shapes not in self.recordings:
            if self.gave_up or len(self.recordings) >= _MAX_GRAPHS or len(self.seen) >= _MAX_SHAPES:
                return self.iterate(batches, seeds)
            self.seen[shapes] += 1
            moved = [{name: blob.to(self.device, copy=True) for name, blob in batch.items()} for batch in batches]
            if self.seen[shapes] <= EAGER_ITERATIONS:
                return self._rehearse(moved, seeds, watched=self.seen[shapes] == EAGER_ITERATIONS)
            if not self._record(shapes, moved):
                return self.iterate(moved, seeds)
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
                self._give_up(f"{warning.filename}:{warning.lineno} waits for the GPU")
        return values

    def _record(self, shapes: Hashable, inputs: Batches) -> bool:
        """Recording computes nothing, so a failure leaves the weights as they were."""
        passes, stream = [], torch.cuda.current_stream(self.device)
        gc.collect()  # an old graph that was freed in the middle would break the recording
        try:
            for number, batch in enumerate(inputs):
                graph = torch.cuda.CUDAGraph()
                # Other threads go on meanwhile: the loader's pins memory.
                with torch.cuda.graph(graph, self.pool, stream=self.stream, capture_error_mode="thread_local"):
                    passes.append(_RecordedPass(graph, batch, self.iterate.run_pass(inputs, number)))
        except (RuntimeError, CaffeCompatError) as error:
            torch.cuda.set_stream(stream)
            self._give_up(str(error.__context__ or error).partition("\n")[0])
            self._leave_capture()
            return False
        self.recordings[shapes] = passes
        logger.info("Replaying iterations as a CUDA graph")
        return True

    def _leave_capture(self) -> None:
        """A broken recording leaves torch's random generator in capture mode, until a sound one ends."""
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self.stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=self.device)

    def _give_up(self, reason: str) -> None:
        self.gave_up = True
        logger.info("Training without a CUDA graph: %s", reason)
