"""Memory for blobs. Fresh pages cost as much as a shallow layer does, so they are used again."""

import math
import mmap
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.backends.native.simd import LINE

Floats = NDArray[np.float32]

# Pixels that lie a multiple of this many words apart compete for the same few sets of the cache.
_ALIASING_STRIDE = 256


def aligned(shape: tuple[int, ...], at_once: bool = True) -> Floats:
    """Zeros that start a page. Unless they are wanted `at_once`, only the pages that are used take memory."""
    try:
        pages = mmap.mmap(-1, math.prod(shape) * 4, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE * at_once)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    # Huge pages are a little faster in use, but in a virtual machine much slower to get. So they are left for the
    # system to put in later, if the process lasts.
    with suppress(OSError):
        if at_once:
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.float32).reshape(shape)


def address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class OutOfRoom(Exception):
    """An arena would need at least so many words."""


class Arena:
    """Lays blobs out in `memory`. A blob's place is free again once no view of it is left. Not thread-safe."""

    def __init__(self, memory: Floats) -> None:
        self.memory, self._start = memory, address(memory)
        # How far the blobs have reached, in words.
        self.used = 0
        # In order: where each blob starts and stops, and the array that every view of it keeps alive.
        self._places: list[tuple[int, int, weakref.ref[Any]]] = []

    def empty(self, *shape: int) -> Floats:
        size, start = math.prod(shape), 0
        self._places = [each for each in self._places if each[2]() is not None]
        index = 0
        while index < len(self._places) and start + size > self._places[index][0]:
            start, index = self._places[index][1], index + 1
        stop = start + size + -size % LINE
        if stop > len(self.memory):
            raise OutOfRoom(stop)
        flat = np.frombuffer(self.memory.data, np.float32, size, start * 4)
        self._places.insert(index, (start, stop, weakref.ref(flat)))
        self.used = max(self.used, stop)
        return flat.reshape(shape)

    def blob(self, shape: tuple[int, ...]) -> Floats:
        """With four axes, (N, C, H, W), it lies channels-last."""
        if len(shape) != 4:
            return self.empty(*shape)
        count, channels, rows, columns = shape
        gap = LINE if channels % _ALIASING_STRIDE == 0 and rows * columns > 1 else 0
        return self.empty(count, rows, columns, channels + gap)[..., :channels].transpose(0, 3, 1, 2)

    def holds(self, array: NDArray[Any]) -> bool:
        return 0 <= address(array) - self._start < self.memory.nbytes

    def detached(self, array: Floats) -> Floats:
        """A view of the same memory that does not keep its place from being used again."""
        if not array.size or not self.holds(array):
            return array
        return np.ndarray(array.shape, np.float32, self.memory, address(array) - self._start, array.strides)
