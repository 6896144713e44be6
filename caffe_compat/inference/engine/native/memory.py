"""Memory for blobs. Fresh pages cost as much as a shallow layer does, so they are used again."""

import math
import mmap
import weakref
from bisect import insort
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffe_compat.rewrites.ops import Floats

_CACHE_LINE = 64
# A blob that is smaller than a block by more than this would keep it from larger ones.
_LOOSEST_FIT = 12


def aligned(shape: tuple[int, ...]) -> Floats:
    """An unset array that starts a cache line."""
    size = math.prod(shape)
    raw = np.empty(size + _CACHE_LINE // 4, np.float32)
    start = -raw.ctypes.data % _CACHE_LINE // 4
    return raw[start : start + size].reshape(shape)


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
            # Kernels fetch ahead, which is very slow on a page that has never been touched.
            block.memory[:: mmap.PAGESIZE // 4] = 0
            insort(self._blocks, block, key=lambda each: each.memory.size)
        flat = np.frombuffer(block.memory.data, np.float32, size)
        block.user = weakref.ref(flat)
        return flat.reshape(shape)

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
