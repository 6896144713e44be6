"""How a forest is stored, and what its nodes look at.

A patch is 32x32 pixels, which is 16x16 in the halved channels. It predicts the segments of its middle 16x16 pixels.
A node compares a feature with its threshold. A feature is one value of a channel, or the difference of a smoothed
channel between two cells of a 5x5 grid. Both are the difference of two places in the patch of a `feature_sheet`, whose
last channel is zero.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_compat.jit import inlined
from caffe_compat.media import Array
from caffe_compat.media.blur import triangle_blur
from caffe_compat.media.images import to_bytes

SIDE = 16
AREA = SIDE * SIDE
MARGIN = SIDE // 2
GRID = (1, 4, 8, 11, 14)

# A leaf has up to four segments, so a pixel takes two bits, and a float32 holds twelve pixels exactly.
SEGMENTS = 4
PIXELS_A_WORD = 12
LEAF_WORDS = -(-AREA // PIXELS_A_WORD)

# The columns of a node. A LINK above 0 is the node for features below the threshold, and the next node is for the
# rest. Any other LINK is minus the number of a leaf. Leaf 0 has no boundary, so zeros are a forest that finds nothing.
FIRST, SECOND, THRESHOLD, LINK = range(4)

Bytes = NDArray[np.uint8]


class Forest(NamedTuple):
    """Indices and bits are whole numbers in float32, which is all that a caffemodel holds."""

    nodes: NDArray[np.float32]  # (trees, N, 4)
    leaves: NDArray[np.float32]  # (trees, L, LEAF_WORDS + 1): the segments, then the weight of their vote


def channel_use(forest: Forest, channels: int) -> NDArray[np.int64]:
    """How many nodes test each channel."""
    places = forest.nodes[..., FIRST][forest.nodes[..., LINK] > 0].astype(np.int64)
    return np.bincount(places % (2 * channels + 1) % channels, minlength=channels)


def feature_sheet(channels: Array) -> Bytes:
    """(h, w, C) channels as (h + SIDE, w + SIDE, 2C + 1) bytes: lightly blurred, smoothed, and zero.

    The patch that starts at (i, j) here predicts the pixels from (2i - MARGIN, 2j - MARGIN) of the picture.
    """
    count = channels.shape[2]
    channels = np.ascontiguousarray(channels, np.float32)
    sheet = np.zeros((*channels.shape[:2], 2 * count + 1), np.uint8)
    for start, radius in ((0, 1), (count, 4)):
        sheet[..., start : start + count] = to_bytes(triangle_blur(channels, radius))
    return np.pad(sheet, ((MARGIN, MARGIN), (MARGIN, MARGIN), (0, 0)), "symmetric")


def place_offsets(sheet: Bytes) -> NDArray[np.uint64]:
    """For each place in a patch, in the order (row, column, channel), how far from the patch's start it lies."""
    width, depth = sheet.shape[-2:]
    return np.asarray(np.arange(SIDE)[:, None] * width * depth + np.arange(SIDE * depth), np.uint64).ravel()


@inlined
def pack_segments(segments: Bytes, words: NDArray[np.float32]) -> None:
    for word in range(LEAF_WORDS):
        bits = 0
        for k in range(min(PIXELS_A_WORD, AREA - word * PIXELS_A_WORD)):
            bits |= int(segments[word * PIXELS_A_WORD + k]) << (2 * k)
        words[word] = bits


@inlined
def unpack_segments(words: NDArray[np.float32], segments: Bytes) -> None:
    """`segments` needs room for whole words."""
    for word in range(LEAF_WORDS):
        bits = int(words[word])
        for k in range(PIXELS_A_WORD):
            segments[word * PIXELS_A_WORD + k] = (bits >> (2 * k)) & (SEGMENTS - 1)
