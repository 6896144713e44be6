"""Memory for blobs. Fresh pages cost as much as a shallow layer does, so they are used again."""

import math
import mmap
import weakref
from bisect import insort
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# A blob that is smaller than a block by more than this would keep it from larger ones.
_LOOSEST_FIT = 12


def aligned(shape: tuple[int, ...]) -> Floats:
    """Zeros that start a page. All their pages exist, because fetching ahead is very slow on one that does not."""
    size = math.prod(shape)
    try:
        pages = mmap.mmap(-1, size * 4, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    except OSError as error:
        raise MemoryError from error
    # Huge pages are a little faster in use, but in a virtual machine much slower to get. So they are left for the
    # system to put in later, if the process lasts.
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.float32).reshape(shape)


@dataclass(eq=False)
class _Block:
    memory: Floats
    # The array that every view of the block keeps alive.
    user: weakref.ref[Any] | None = None


class Arena:
    """A block is free again once no view of it is left. Not thread-safe."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []

    def empty(self, *shape: int) -> Floats:
        size = math.prod(shape)
        free = [each for each in self._blocks if each.user is None or each.user() is None]
        block = next((each for each in free if size <= each.memory.size <= size * _LOOSEST_FIT), None)
        if block is None:
            if outgrown := [each for each in free if size / 2 < each.memory.size < size]:
                self._blocks.remove(outgrown.pop())
            del free, outgrown
            block = _Block(aligned((size,)))
            insort(self._blocks, block, key=lambda each: each.memory.size)
        flat = np.frombuffer(block.memory.data, np.float32, size)
        block.user = weakref.ref(flat)
        return flat.reshape(shape)

    def blob(self, shape: tuple[int, ...]) -> Floats:
        """With four axes, (N, C, H, W), it lies channels-last."""
        if all(shape) and len(shape) == 4:
            return self.empty(shape[0], *shape[2:], shape[1]).transpose(0, 3, 1, 2)
        return self.empty(*shape) if all(shape) else np.empty(shape, np.float32)

    def dense(self, x: Any) -> Floats:
        """An (H, W, C) blob as contiguous float32, which may be itself."""
        if x.dtype == np.float32 and x.flags.c_contiguous and x.flags.aligned:
            return x  # type: ignore[no-any-return]
        copy = self.empty(*x.shape)
        if x.shape[2] <= 4:  # numpy is slow at an innermost axis this short
            for channel in range(x.shape[2]):
                copy[:, :, channel] = x[:, :, channel]
        else:
            copy[...] = x
        return copy

    def shrink(self) -> None:
        """Give back the blocks that were not used since the last call. No blob may be alive."""
        self._blocks = [_Block(each.memory) for each in self._blocks if each.user is not None]
