"""The patches that trees learn from, and the segments that their true boundaries cut them into."""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError
from caffe_compat.forest.trees import AREA, LEAF_WORDS, MARGIN, SEGMENTS, SIDE, Bytes, feature_sheet, pack_segments
from caffe_compat.jit import compiled, inlined
from caffe_compat.media import Array

MOST_BYTES = 8 << 30
SIGNATURE_BITS = 256

_UNSET = 255


class Patches(NamedTuple):
    """A tree's training set. Those without a boundary share row 0 of `segments` and `signatures`."""

    starts: NDArray[np.uint64]  # in the flattened sheet, rising
    rows: NDArray[np.uint32]
    segments: NDArray[np.float32]  # packed as leaves are
    signatures: NDArray[np.uint32]  # a bit for each of some random pairs of pixels: do their segments differ?


class PatchPool:
    """All training pictures, one below the other, from their (h, w, C) channels and (H, W) labels.

    A label from 0.5 to 1 is a boundary. Patches that touch a label outside 0 to 1 are left out.
    """

    def __init__(self, pictures: Iterable[tuple[Array, Array]]) -> None:
        parts: list[tuple[Bytes, Array, Array]] = []
        height = width = 0
        for channels, label in pictures:
            sheet = feature_sheet(channels)
            parts.append((sheet, (label >= 0.5) & (label <= 1), ~((label >= 0) & (label <= 1))))
            height, width = height + len(sheet), max(width, sheet.shape[1])
            if height * width * sheet.shape[2] > MOST_BYTES:
                raise CaffeCompatError(
                    f"{len(parts):,} pictures pass the limit of {MOST_BYTES >> 30} GiB of channels; lower max_iter"
                )
        if not parts:
            raise CaffeCompatError("there is no picture to grow the forest from; raise max_iter")
        self.sheet = np.zeros((height, width, parts[0][0].shape[2]), np.uint8)
        self._boundaries = np.zeros((2 * height, 2 * width), bool)
        with_boundary: list[Array] = []
        without: list[Array] = []
        top = 0
        while parts:  # each part is freed as it is copied
            sheet, boundaries, unknown = parts.pop()
            self.sheet[top : top + len(sheet), : sheet.shape[1]] = sheet
            self._boundaries[2 * top + MARGIN :, MARGIN:][: len(boundaries), : boundaries.shape[1]] = boundaries
            marked, usable = _touched(boundaries, False), ~_touched(unknown, True)
            for corners, chosen in ((with_boundary, usable & marked), (without, usable & ~marked)):
                rows, columns = np.nonzero(chosen)
                corners.append(((top + rows) * width + columns).astype(np.uint32))
            top += len(sheet)
        self._with_boundary, self._without = np.concatenate(with_boundary), np.concatenate(without)
        if not self._with_boundary.size:
            raise CaffeCompatError(
                f"no whole {SIDE}x{SIDE} patch of the labels holds a boundary, so there is nothing to learn"
            )

    def draw(self, count: int, positive_share: float, rng: np.random.Generator) -> Patches:
        """Up to `count` different patches, fewer if the pool lacks those of one kind."""
        kinds = ((self._with_boundary, positive_share), (self._without, 1 - positive_share))
        total = min(count, *(corners.size / share for corners, share in kinds if corners.size))
        positive, negative = (
            rng.choice(corners, min(max(round(total * share), 1), corners.size), replace=False, shuffle=False)
            for corners, share in kinds
        )
        positive.sort()
        pairs = rng.integers(AREA, size=(SIGNATURE_BITS, 2)).astype(np.uint8)
        segments, signatures = _describe(self._boundaries, positive, pairs)
        corners = np.concatenate([positive, negative]).astype(np.uint64)
        rows = np.concatenate([np.arange(1, positive.size + 1), np.zeros_like(negative)]).astype(np.uint32)
        order = corners.argsort()  # neighbours in memory stay neighbours all the way down a tree
        return Patches(corners[order] * np.uint64(self.sheet.shape[2]), rows[order], segments, signatures)


def _touched(marks: Array, outside: bool) -> Array:
    """For each patch, whether the pixels that it predicts include a mark."""
    near = cv2.dilate(
        marks.view(np.uint8), np.ones((SIDE, SIDE), np.uint8), borderType=cv2.BORDER_CONSTANT, borderValue=(outside,)
    )
    return np.asarray(near[::2, ::2] > 0)


@compiled
def _describe(boundaries: Array, corners: Array, pairs: Bytes) -> tuple[NDArray[np.float32], NDArray[np.uint32]]:
    packed = np.zeros((corners.size + 1, LEAF_WORDS), np.float32)
    signatures = np.zeros((corners.size + 1, SIGNATURE_BITS // 32), np.uint32)
    segments, queue = np.empty(AREA, np.uint8), np.empty(AREA, np.int64)
    for row, corner in enumerate(corners, 1):
        top, left = divmod(np.int64(corner), boundaries.shape[1] // 2)
        cut_into_segments(boundaries[2 * top : 2 * top + SIDE, 2 * left : 2 * left + SIDE], segments, queue)
        pack_segments(segments, packed[row])
        for bit in range(SIGNATURE_BITS):
            signatures[row, bit // 32] |= (segments[pairs[bit, 0]] != segments[pairs[bit, 1]]) << (bit % 32)
    return packed, signatures


@compiled
def cut_into_segments(boundaries: Array, segments: Bytes, queue: NDArray[np.int64]) -> None:
    """Number the largest regions between a patch's boundaries. The other pixels join a neighbour.

    A boundary pixel is one that differs from its right or lower neighbour, so it joins its left or upper one if it can.
    """
    segments[:] = _UNSET
    sizes = np.zeros(AREA, np.int64)
    regions = 0
    for pixel in range(AREA):
        if segments[pixel] == _UNSET and not boundaries[pixel // SIDE, pixel % SIDE]:
            sizes[regions] = _flood(boundaries, segments, pixel, regions, queue)
            regions += 1
    if regions < 2:
        segments[:] = 0
        return
    number = np.full(_UNSET + 1, _UNSET, np.uint8)
    for rank in range(min(regions, SEGMENTS)):
        largest = sizes[:regions].argmax()
        number[largest], sizes[largest] = rank, 0
    waiting = 0
    for pixel in range(AREA):
        segments[pixel] = number[segments[pixel]]
        queue[waiting] = pixel
        waiting += segments[pixel] == _UNSET
    while waiting:
        for k in range(waiting):  # the choices wait in `sizes`, so that a pixel cannot pass its own along the line
            sizes[k] = _UNSET
            for neighbour in _around(queue[k]):
                if sizes[k] == _UNSET:
                    sizes[k] = segments[neighbour]
        left_over = 0
        for k in range(waiting):
            segments[queue[k]], queue[left_over] = sizes[k], queue[k]
            left_over += sizes[k] == _UNSET
        waiting = left_over


@inlined
def _around(pixel: int) -> tuple[int, int, int, int]:
    """The left, upper, right and lower neighbour, or at the patch's rim the pixel itself."""
    y, x = pixel // SIDE, pixel % SIDE
    return pixel - (x > 0), pixel - SIDE * (y > 0), pixel + (x < SIDE - 1), pixel + SIDE * (y < SIDE - 1)


@inlined
def _flood(boundaries: Array, segments: Bytes, seed: int, region: int, queue: NDArray[np.int64]) -> int:
    segments[seed], queue[0], done, size = region, seed, 0, 1
    while done < size:
        for neighbour in _around(queue[done]):
            if segments[neighbour] == _UNSET and not boundaries[neighbour // SIDE, neighbour % SIDE]:
                segments[neighbour], queue[size] = region, neighbour
                size += 1
        done += 1
    return size
