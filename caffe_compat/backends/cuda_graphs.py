"""Recording a network's kernels once for each input size, so that a run is one launch."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Tensors = dict[str, Tensor]

# Recording costs as much as many runs, so a size must come this often first.
_RUNS_BEFORE_RECORDING = 3
_MOST_RECORDINGS = 16
_MOST_SIZES_COUNTED = 4096


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    # In pinned host memory.
    staging: Tensors
    landing: Tensors
    # On the GPU.
    inputs: Tensors
    outputs: Tensors


class Replayer:
    """Not thread-safe. Recordings share their working memory, which is safe as only one runs at a time."""

    def __init__(self, forward: Callable[[Mapping[str, Tensor]], Tensors], device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._stream = torch.cuda.Stream(device)
        self._seen: Counter[Hashable] = Counter()
        self.recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self.recording = False
        self._failed = False

    def run(self, inputs: Tensors) -> Tensors | None:
        """From host tensors to new host tensors, or None if this size has no recording."""
        recording = self._recording_for(inputs)
        if recording is None:
            return None
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            for name, blob in inputs.items():
                # In parts, so that each crosses the bus while the next is being pinned.
                for part, staged, target in zip(
                    *map(_parts, (blob, recording.staging[name], recording.inputs[name])), strict=True
                ):
                    target.copy_(staged.copy_(part), non_blocking=True)
            recording.graph.replay()
            for name, top in recording.outputs.items():
                recording.landing[name].copy_(top, non_blocking=True)
            self._stream.synchronize()
        return {name: torch.empty(top.shape).copy_(top) for name, top in recording.landing.items()}

    def _recording_for(self, inputs: Tensors) -> _Recording | None:
        key = tuple((name, blob.shape, blob.dtype) for name, blob in inputs.items())
        if key not in self.recordings:
            if len(self._seen) > _MOST_SIZES_COUNTED:
                self._seen.clear()
            self._seen[key] += 1
            if self._failed or self._seen[key] < _RUNS_BEFORE_RECORDING:
                return None
            del self._seen[key]
            self.recording = True
            try:
                # torch remembers cuDNN's algorithms for each thread, and this one's were chosen without tuning.
                with ThreadPoolExecutor(1) as fresh:
                    self.recordings[key] = fresh.submit(self._record, inputs).result()
            except RuntimeError as error:
                logger.info("Going on without CUDA graphs: %s", str(error).partition("\n")[0])
                self._failed = True
                return None
            finally:
                self.recording = False
            if len(self.recordings) > _MOST_RECORDINGS:
                self.recordings.popitem(last=False)
        self.recordings.move_to_end(key)
        return self.recordings[key]

    def _record(self, examples: Tensors) -> _Recording:
        pool = next((each.graph.pool() for each in self.recordings.values()), None)
        with torch.no_grad(), torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                inputs = {name: blob.to(self._device) for name, blob in examples.items()}
                self._forward(inputs)  # cuDNN chooses its algorithms, which it cannot do while being recorded
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
                outputs = self._forward(inputs)
            return _Recording(graph, _pinned_like(inputs), _pinned_like(outputs), inputs, outputs)


def _pinned_like(tensors: Tensors) -> Tensors:
    return {name: torch.empty(each.shape, dtype=each.dtype, pin_memory=True) for name, each in tensors.items()}


def _parts(blob: Tensor) -> tuple[Tensor, ...]:
    return blob.chunk(4) if blob.ndim == 4 else (blob,)
