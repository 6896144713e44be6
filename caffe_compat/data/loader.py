"""Batches from a network's data layers, read ahead on torch's DataLoader."""

import gc
import math
import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from caffe_compat.data.locations import locate_files
from caffe_compat.data.samples import Samples, samples_class
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.media import Array
from caffe_compat.schema.definition import Definition
from caffe_compat.schema.messages import Message, describe, pb
from caffe_compat.schema.shapes import MAX_BLOB_VALUES, Shape, show_shape
from caffe_compat.schema.state import active_layers
from caffe_compat.threads import in_threads

Batch = dict[str, Tensor]

# Longer streams are drawn with replacement, as their order would not fit in memory.
_LONGEST_PERMUTATION = 1 << 25
_BATCHES_AHEAD = 2


@dataclass
class Stream:
    """One data layer's samples, epoch after epoch. What stands at a position depends on the seed alone."""

    samples: Samples
    place: str
    key: tuple[int, ...]
    _epoch: tuple[int, Array] | None = None

    def _rng(self, purpose: int, number: int) -> np.random.Generator:
        return np.random.default_rng([*self.key, purpose, number])

    def _index(self, position: int) -> int:
        length = len(self.samples)
        if self.samples.random_skip:
            position += int(self._rng(0, 0).integers(self.samples.random_skip))
        epoch, offset = divmod(position, length)
        if not self.samples.shuffle:
            return offset
        if length > _LONGEST_PERMUTATION:
            return int(self._rng(1, position).integers(length))
        order = self._epoch
        if order is None or order[0] != epoch:
            order = self._epoch = epoch, self._rng(1, epoch).permutation(length)
        return int(order[1][offset])

    def batch(self, number: int) -> dict[str, Array]:
        samples = self.samples
        positions = range(number * samples.batch_size, (number + 1) * samples.batch_size)
        with located(self.place):
            indices = [self._index(position) for position in positions]
            rows = [samples.sample(index, self._rng(2, at)) for index, at in zip(indices, positions, strict=True)]
            rows = [samples.trimmed(number, row) for row in rows]
            columns = zip(samples.layer.top, zip(*rows, strict=True), strict=True)
            return {top: self._stacked(arrays, indices) for top, arrays in columns}

    def _stacked(self, arrays: Sequence[Array], indices: Sequence[int]) -> Array:
        for array, index in zip(arrays, indices, strict=True):
            if array.shape != arrays[0].shape:
                first, other = self.samples.describe(indices[0]), self.samples.describe(index)
                raise CaffeCompatError(
                    f"sizes differ within a batch: {first} is {show_shape(arrays[0].shape)} and {other} is "
                    f"{show_shape(array.shape)}. Crop or resize them, or use batch_size 1 with iter_size"
                )
        stacked = np.stack(arrays)
        return stacked.astype(np.float32) if stacked.itemsize > 4 or not stacked.dtype.isnative else stacked


class _Batches(Dataset[Any]):
    def __init__(self, streams: Sequence[Stream], as_tensors: bool) -> None:
        self.streams, self.as_tensors = streams, as_tensors

    def __getitem__(self, number: int) -> Any:
        try:
            arrays = {top: array for stream in self.streams for top, array in stream.batch(number).items()}
        except CaffeCompatError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        return {top: torch.from_numpy(array) for top, array in arrays.items()} if self.as_tensors else arrays


class Feed:
    """The tops of all data layers in one state of a network. `next(feed)` gives them as the network takes them."""

    def __init__(
        self,
        definition: Definition,
        state: Message,
        device: torch.device | str = "cpu",
        seed: int = 0,
        workers: int = 0,
    ) -> None:
        self.device, self.workers = torch.device(device), workers
        self.streams: list[Stream] = []
        self.shapes: dict[str, Shape] = {}
        self._normalization: dict[str, tuple[Tensor, Tensor]] = {}
        with located(definition.origin):
            net = pb.NetParameter(layer=active_layers(definition.proto, state), state=state)
        if definition.proto.HasField("model_info"):
            net.model_info.CopyFrom(definition.proto.model_info)
        for layer in net.layer:
            if (kind := samples_class(layer.type)) is not None:
                with located(place := f"{definition.origin}: {describe(layer)}"):
                    locate_files(layer, definition.origin)
                    self._add(Stream(kind(layer, net), place, (seed, state.phase, len(self.streams))))
        self._ahead: Iterator[Any] | None = None
        self.seek(0)

    def _add(self, stream: Stream) -> None:
        samples, tops = stream.samples, stream.samples.layer.top
        if samples.batch_size < 1:
            raise CaffeCompatError("batch_size must be at least 1")
        shapes = [(samples.batch_size, *shape) for shape in samples.shapes()]
        if len(shapes) != len(tops):
            raise CaffeCompatError(f"makes {len(shapes)} top(s), but {len(tops)} are named")
        if (largest := max(shapes, key=math.prod)) and math.prod(largest) > MAX_BLOB_VALUES:
            raise CaffeCompatError(f"a batch of {show_shape(largest)} is over the limit of {MAX_BLOB_VALUES:,} values")
        self.streams.append(stream)
        self.shapes.update(zip(tops, shapes, strict=True))
        for top, pair in samples.normalization().items():
            mean, scale = (torch.tensor(np.asarray(values, np.float32), device=self.device) for values in pair)
            self._normalization[top] = mean, scale

    def stream_of(self, top: str) -> Stream | None:
        return next((stream for stream in self.streams if top in stream.samples.layer.top), None)

    def reseed(self, seed: int) -> None:
        self.close()
        self.streams = [Stream(each.samples, each.place, (seed, *each.key[1:])) for each in self.streams]

    def set_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Give the MemoryData layer its data, and start from the first row."""
        memories = [stream.samples for stream in self.streams if hasattr(stream.samples, "set_arrays")]
        if not memories:
            raise CaffeCompatError("the network has no MemoryData layer")
        memories[0].set_arrays(data, labels)
        self.seek(self.position % self._stride, self._stride, self.period)

    def check(self) -> None:
        """Raise if any layer's data would spoil training."""
        for stream in self.streams:
            with located(stream.place):
                stream.samples.check()

    def seek(self, start: int, stride: int = 1, period: int | None = None) -> None:
        """Go on with the batches `start`, `start + stride` and so on, beginning again at 0 after `period` of them."""
        self.close()
        self.position, self._stride, self.period = start, stride, period

    def close(self) -> None:
        """End the workers. Reading on starts new ones."""
        self._ahead = None

    def read(self) -> Batch:
        """The next batch as it was read: on the host, in its own types."""
        if self._ahead is None:
            self._ahead = self._start()
        batch = next(self._ahead)
        self.position += self._stride
        if isinstance(batch, CaffeCompatError):
            raise batch
        return {top: torch.as_tensor(values) for top, values in batch.items()}

    def prepare(self, batch: Mapping[str, Tensor]) -> Batch:
        """What `read` gave, as normalised float32 on the device."""
        prepared = {top: values.to(self.device, non_blocking=True).float() for top, values in batch.items()}
        for top, (mean, scale) in self._normalization.items():
            prepared[top] = (prepared[top] - mean).mul_(scale)
        return prepared

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Batch:
        return self.prepare(self.read())

    def _start(self) -> Iterator[Any]:
        period = self.period
        numbers = (number % period if period else number for number in count(self.position, self._stride))
        workers = self.workers if self.streams and all(each.samples.reads_ahead for each in self.streams) else 0
        if not workers:
            return map(_Batches(self.streams, as_tensors=False).__getitem__, numbers)
        if sys.platform != "linux":  # forking is unsafe or missing there, and layers' settings cannot be pickled
            return in_threads(_Batches(self.streams, as_tensors=False).__getitem__, numbers, workers)
        # Tensors travel through /dev/shm, which containers keep small. Arrays go through a pipe instead.
        ahead = 4 * sum(map(math.prod, self.shapes.values())) * (workers * _BATCHES_AHEAD + 2)
        roomy = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 4 * ahead
        loader = DataLoader(
            _Batches(self.streams, as_tensors=roomy),
            batch_size=None,
            sampler=numbers,
            num_workers=workers,
            collate_fn=_unchanged,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=_leave_signals_to_parent,
            multiprocessing_context="fork",
            generator=torch.Generator(),
            prefetch_factor=_BATCHES_AHEAD,
        )
        threads = cv2.getNumThreads()
        cv2.setNumThreads(1)  # OpenCV's pool does not survive a fork
        gc.freeze()  # or a worker would collect our garbage, and crash on what belongs to CUDA
        try:
            return iter(loader)
        finally:
            gc.unfreeze()
            cv2.setNumThreads(threads)


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_parent(worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach every process, but the trainer needs its workers to finish its step."""

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_parent, daemon=True).start()
