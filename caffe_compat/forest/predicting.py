"""From a forest and a picture to a soft boundary map."""

import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError
from caffe_compat.forest.trees import (
    AREA,
    FIRST,
    LEAF_WORDS,
    LINK,
    MARGIN,
    PIXELS_A_WORD,
    SECOND,
    SEGMENTS,
    SIDE,
    THRESHOLD,
    Bytes,
    Forest,
    feature_sheet,
    place_offsets,
    unpack_segments,
)
from caffe_compat.jit import compiled, inlined
from caffe_compat.media import Array, Map
from caffe_compat.media.blur import triangle_blur
from caffe_compat.threads import in_threads

_DAMAGED = -1
_NEIGHBOURS = (-SIDE, -1, 1, SIDE)


def predict(forest: Forest, image: Array, channels: Array, trees_per_patch: int, sharpen: int) -> Map:
    """At each pixel of a float (H, W, C) picture, how many leaves put a boundary there, from 0 to 1."""
    height, width = image.shape[:2]
    sheet = feature_sheet(channels)
    rows, columns = channels.shape[0] + 1, channels.shape[1] + 1
    frame = ((MARGIN, MARGIN + height % 2), (MARGIN, MARGIN + width % 2), (0, 0))
    colors = np.pad(triangle_blur(np.ascontiguousarray(image, np.float32), 1), frame, "symmetric")
    offsets, checkers = place_offsets(sheet), np.add.outer(np.arange(rows), np.arange(columns)) % 2

    def votes_of(turn: int) -> NDArray[np.int32]:
        trees = (checkers * trees_per_patch + turn) % len(forest.nodes)
        leaves = _descend(forest.nodes, sheet, offsets, trees)
        if leaves.min() < 0 or leaves.max() >= forest.leaves.shape[1]:
            raise CaffeCompatError("the forest's weights are damaged: a node points outside its tree or its patch")
        return _vote(forest.leaves, trees, leaves, colors, sharpen)

    votes = sum(in_threads(votes_of, range(trees_per_patch)))
    voters = trees_per_patch * np.outer(_cover(rows), _cover(columns))
    share = (votes / np.maximum(voters, 1))[MARGIN : MARGIN + height, MARGIN : MARGIN + width]
    # Votes scatter over neighbouring pixels, so shares are small. This spreads them out and keeps their order.
    missed = 1 - triangle_blur(share.astype(np.float32), 1).clip(0, 1)
    return 1 - missed * missed * missed


def _cover(patches: int) -> Array:
    """How many patches of a row vote on each pixel. A patch's rim does not: it lacks a neighbour to differ from."""
    return np.convolve(np.arange(2 * patches - 1) % 2 == 0, np.pad(np.ones(SIDE - 2), 1))


@compiled
def _descend(nodes: Array, sheet: Bytes, offsets: NDArray[np.uint64], trees: Array) -> NDArray[np.int64]:
    """The leaf that each patch reaches in its tree. Links are checked, because they come from a file."""
    values, leaves = sheet.ravel(), np.empty(trees.shape, np.int64)
    for row in range(trees.shape[0]):
        for column in range(trees.shape[1]):
            tree, node, leaf = trees[row, column], 0, _DAMAGED
            start = np.uint64((row * sheet.shape[1] + column) * sheet.shape[2])
            while True:
                first, second, link = nodes[tree, node, FIRST], nodes[tree, node, SECOND], nodes[tree, node, LINK]
                if -nodes.shape[1] <= link <= 0:
                    leaf = int(-link)
                    break
                if not (
                    node + 1 <= link <= nodes.shape[1] - 2 and 0 <= first < offsets.size and 0 <= second < offsets.size
                ):
                    break
                feature = np.int32(values[start + offsets[int(first)]]) - np.int32(values[start + offsets[int(second)]])
                node = int(link) + (feature >= nodes[tree, node, THRESHOLD])
            leaves[row, column] = leaf
    return leaves


@compiled
def _vote(stored: Array, trees: Array, leaves: Array, colors: Array, sharpen: int) -> NDArray[np.int32]:
    """Each leaf votes for the pixels on both sides of the borders between its segments."""
    votes = np.zeros(colors.shape[:2], np.int32)
    segments, border = np.empty(LEAF_WORDS * PIXELS_A_WORD, np.uint8), np.empty(AREA, np.uint8)
    means, choices = np.empty((SEGMENTS, colors.shape[2] + 1), np.float32), np.empty(AREA, np.uint8)
    for row in range(leaves.shape[0]):
        for column in range(leaves.shape[1]):
            if leaves[row, column] == 0:
                continue
            top, left = 2 * row, 2 * column
            unpack_segments(stored[trees[row, column], leaves[row, column]], segments)
            if sharpen:
                _mean_colors(segments, colors, top, left, means)
            for _ in range(sharpen):
                count = _list_border(segments, border)
                for k in range(count):
                    choices[k] = _likest_segment(segments, int(border[k]), colors, top, left, means)
                for k in range(count):
                    segments[border[k]] = choices[k]
            for k in range(_list_border(segments, border)):
                votes[top + border[k] // SIDE, left + border[k] % SIDE] += 1
    return votes


@inlined
def _list_border(segments: Bytes, border: Bytes) -> int:
    """List the pixels inside the rim that have a neighbour of another segment, and count them."""
    count = 0
    for y in range(1, SIDE - 1):
        for pixel in range(y * SIDE + 1, (y + 1) * SIDE - 1):
            own = segments[pixel]
            sideways = (own ^ segments[pixel - 1]) | (own ^ segments[pixel + 1])
            border[count] = pixel
            count += (sideways | (own ^ segments[pixel - SIDE]) | (own ^ segments[pixel + SIDE])) != 0
    return count


@inlined
def _mean_colors(segments: Bytes, colors: Array, top: int, left: int, means: Array) -> None:
    """From every second row and column. The last column of `means` counts the pixels."""
    means[:] = 0
    for y in range(0, SIDE, 2):
        for x in range(y // 2 % 2, SIDE, 2):
            segment = segments[y * SIDE + x]
            means[segment, -1] += 1
            for channel in range(colors.shape[2]):
                means[segment, channel] += colors[top + y, left + x, channel]
    for segment in range(SEGMENTS):
        for channel in range(colors.shape[2]):
            means[segment, channel] /= means[segment, -1]  # a segment too small to be sampled gets NaN, and stays put


@inlined
def _likest_segment(segments: Bytes, pixel: int, colors: Array, top: int, left: int, means: Array) -> int:
    """Of a pixel's segment and its neighbours', the one whose mean colour is nearest to its own."""
    y, x = top + pixel // SIDE, left + pixel % SIDE
    best = tried = segments[pixel]
    least = _distance(colors, y, x, means, best)
    for step in _NEIGHBOURS:
        other = segments[pixel + step]
        if other != segments[pixel] and other != tried:
            tried, distance = other, _distance(colors, y, x, means, other)
            if distance < least:
                best, least = other, distance
    return int(best)


@inlined
def _distance(colors: Array, y: int, x: int, means: Array, segment: int) -> np.float32:
    total = np.float32(0)
    for channel in range(colors.shape[2]):
        difference = colors[y, x, channel] - means[segment, channel]
        total += difference * difference
    return total
