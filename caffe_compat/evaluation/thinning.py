"""Guo-Hall thinning, as MATLAB's bwmorph does it, of up to 64 binary maps at once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.jit import compiled, inlined


def thin(mask: NDArray[Any]) -> NDArray[np.bool_]:
    """The non-zero regions of an (H, W) array, worn down to lines one pixel wide."""
    planes = np.pad(np.asarray(mask) != 0, 1).astype(np.int64, order="C")
    thin_planes(planes.reshape(-1), planes.shape[1])
    return np.asarray(planes[1:-1, 1:-1] != 0)


@inlined
def _two_or_more(a: int, b: int, c: int, d: int) -> int:
    return (a & b) | (c & d) | ((a | b) & (c | d))


@inlined
def _removable(planes: NDArray[np.int64], pixel: int, right: int, down: int) -> int:
    """The planes in which a pixel goes in this pass. Its neighbours n1 to n8 run anticlockwise from the right."""
    n1, n2, n3 = planes[pixel + right], planes[pixel + right - down], planes[pixel - down]
    n4, n5, n6 = planes[pixel - right - down], planes[pixel - right], planes[pixel - right + down]
    n7, n8 = planes[pixel + down], planes[pixel + right + down]
    n12, n34, n56, n78 = n1 | n2, n3 | n4, n5 | n6, n7 | n8
    n23, n45, n67, n81 = n2 | n3, n4 | n5, n6 | n7, n8 | n1
    start1, start3, start5, start7 = ~n1 & n23, ~n3 & n45, ~n5 & n67, ~n7 & n81
    one_arc = (start1 | start3 | start5 | start7) & ~_two_or_more(start1, start3, start5, start7)
    not_an_end = _two_or_more(n12, n34, n56, n78) & _two_or_more(n23, n45, n67, n81)
    enclosed = n12 & n34 & n56 & n78 & n23 & n45 & n67 & n81
    other_pass = n1 & (n23 | ~n8)
    return int(planes[pixel] & one_arc & not_an_end & ~enclosed & ~other_pass)


@compiled
def thin_planes(planes: NDArray[np.int64], width: int) -> None:
    """Thin in place a flattened picture with a frame of zeros. Each bit of its values is a binary map of its own.

    Only pixels beside a change are looked at again, so the time follows the number of pixels removed.
    """
    neighbours = (1, 1 - width, -width, -1 - width, -1, width - 1, width, width + 1)
    queue, next_queue = np.empty(planes.size, np.int64), np.empty(planes.size, np.int64)
    removed = np.empty(planes.size, np.int64)
    passes_due = np.zeros(planes.size, np.uint8)
    queued = 0
    for pixel in range(planes.size):
        if planes[pixel]:
            queue[queued], passes_due[pixel] = pixel, 2
            queued += 1
    turn = 1  # the second pass is the first, turned by half a circle
    while queued:
        for k in range(queued):
            removed[k] = _removable(planes, queue[k], turn, turn * width)
        kept = 0
        for k in range(queued):
            pixel = queue[k]
            planes[pixel] &= ~removed[k]
            passes_due[pixel] -= 1
            if passes_due[pixel]:
                next_queue[kept] = pixel
                kept += 1
        for k in range(queued):
            if removed[k]:
                for offset in neighbours:
                    pixel = queue[k] + offset
                    if planes[pixel] & removed[k]:
                        if not passes_due[pixel]:
                            next_queue[kept] = pixel
                            kept += 1
                        passes_due[pixel] = 2
        queue, next_queue, queued, turn = next_queue, queue, kept, -turn
