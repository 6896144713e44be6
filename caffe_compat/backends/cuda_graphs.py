"""Recording kernels as CUDA graphs, once for each set of input shapes, so that a run is one launch."""

import gc
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError

logger = logging.getLogger(__name__)

Tensors = dict[str, Tensor]

# Recording costs as much as many runs, so the same shapes must come this often first.
EAGER_RUNS = 2
_MOST_RECORDINGS = 16
_MOST_SHAPES_COUNTED = 4096


def shapes_of(*batches: Mapping[str, Tensor]) -> Hashable:
    return tuple((name, blob.shape, blob.dtype) for batch in batches for name, blob in batch.items())


class Replayer[Recording]:
    """Counts input shapes and keeps their recordings. Not thread-safe.

    Recordings share their working memory, which is safe as they run one at a time and their outputs are copied at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.seen: Counter[Hashable] = Counter()
        self.recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self.gave_up = False
        self._pool: Any = None

    def count(self, shapes: Hashable) -> int:
        """Note a run. Gives how often those shapes have now come, or 0 if they have a recording or can get none."""
        if self.gave_up or shapes in self.recordings:
            return 0
        if len(self.seen) > _MOST_SHAPES_COUNTED:
            self.seen.clear()
        self.seen[shapes] += 1
        return self.seen[shapes]

    def record(self, shapes: Hashable, make: Callable[[], Recording]) -> None:
        """Keep what `make` captures, or give up. The caller then runs eagerly, which raises any fault of the work."""
        del self.seen[shapes]
        gc.collect()  # an old graph that was freed in the middle would break the capture
        try:
            self.recordings[shapes] = make()
        except (RuntimeError, CaffeCompatError) as error:
            self.give_up(str(error.__context__ or error).partition("\n")[0])

    def capture[Result](self, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """A graph of the kernels that `work` launches, and the tensors that a replay fills. Nothing is computed."""
        graph, outer = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        try:
            # Other threads go on meanwhile: the data loader's pins memory.
            with torch.cuda.graph(graph, self._pool, self.stream, capture_error_mode="thread_local"):
                result = work()
        except RuntimeError, CaffeCompatError:
            # A broken capture leaves torch on our stream, and its random generator in capture mode until one succeeds.
            torch.cuda.set_stream(outer)
            with torch.cuda.graph(torch.cuda.CUDAGraph(), None, self.stream, capture_error_mode="thread_local"):
                torch.zeros(1, device=self.device)
            raise
        self._pool = graph.pool()
        return graph, result

    def give_up(self, reason: str) -> None:
        self.gave_up = True
        logger.info("Going on without CUDA graphs: %s", reason)


@dataclass(frozen=True)
class _RecordedForward:
    graph: torch.cuda.CUDAGraph
    # In pinned host memory.
    staging: Tensors
    landing: Tensors
    # On the GPU.
    inputs: Tensors
    outputs: Tensors


class ForwardReplayer(Replayer[_RecordedForward]):
    """For inference. The recording that was used longest ago makes way for a new one."""

    def __init__(self, forward: Callable[[Mapping[str, Tensor]], Tensors], device: torch.device) -> None:
        super().__init__(device)
        self._forward = forward
        self.recording = False

    def run(self, inputs: Tensors) -> Tensors | None:
        """From host tensors to new host tensors, or None if this size has no recording."""
        if self.count(shapes := shapes_of(inputs)) > EAGER_RUNS:
            # torch remembers cuDNN's algorithms for each thread, and this one's were chosen without tuning.
            with ThreadPoolExecutor(1) as fresh:
                self.record(shapes, lambda: fresh.submit(self._record, inputs).result())
        if (recording := self.recordings.get(shapes)) is None:
            return None
        self.recordings.move_to_end(shapes)
        if len(self.recordings) > _MOST_RECORDINGS:
            self.recordings.popitem(last=False)
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            for name, blob in inputs.items():
                # In parts, so that each crosses the bus while the next is being pinned.
                for part, staged, target in zip(
                    *map(_parts, (blob, recording.staging[name], recording.inputs[name])), strict=True
                ):
                    target.copy_(staged.copy_(part), non_blocking=True)
            recording.graph.replay()
            for name, top in recording.outputs.items():
                recording.landing[name].copy_(top, non_blocking=True)
            self.stream.synchronize()
        return {name: torch.empty(top.shape).copy_(top) for name, top in recording.landing.items()}

    def _record(self, examples: Tensors) -> _RecordedForward:
        self.recording = True
        try:
            with torch.no_grad(), torch.cuda.device(self.device):
                torch.cuda.synchronize()
                with torch.cuda.stream(self.stream):
                    inputs = {name: blob.to(self.device) for name, blob in examples.items()}
                    self._forward(inputs)  # cuDNN chooses its algorithms, which it cannot do while being recorded
                graph, outputs = self.capture(lambda: self._forward(inputs))
                return _RecordedForward(graph, _pinned_like(inputs), _pinned_like(outputs), inputs, outputs)
        finally:
            self.recording = False


def _pinned_like(tensors: Tensors) -> Tensors:
    return {name: torch.empty(each.shape, dtype=each.dtype, pin_memory=True) for name, each in tensors.items()}


def _parts(blob: Tensor) -> tuple[Tensor, ...]:
    return blob.chunk(4) if blob.ndim == 4 else (blob,)
