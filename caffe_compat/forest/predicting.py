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
_LOWER_BITS = SEGMENTS - 1


def predict(forest: Forest, image: Array, channels: Array, trees_per_patch: int, sharpen: int) -> Map:
    """At each pixel of a float (H, W, C) picture, how many leaves put a boundary there, from 0 to 1."""
    height, width = image.shape[:2]
    sheet = feature_sheet(channels)
    rows, columns = channels.shape[0] + 1, channels.shape[1] + 1
    frame = ((MARGIN, MARGIN + height % 2), (MARGIN, MARGIN + width % 2), (0, 0))
    colors = np.pad(triangle_blur(np.ascontiguousarray(image, np.float32), 1), frame, "symmetric")
    offsets, checkers = place_offsets(sheet), np.add.outer(np.arange(rows), np.arange(columns)) % 2

    def votes_of(turn: int) -> Map:
        trees = ((checkers * trees_per_patch + turn) % len(forest.nodes)).astype(np.uint8)
        leaves = _descend(forest.nodes, sheet, offsets, trees)
        if leaves.min() < 0 or leaves.max() >= forest.leaves.shape[1]:
            raise CaffeCompatError("the forest's weights are damaged: a node points outside its tree or its patch")
        return _vote(forest.leaves, trees, leaves, colors, sharpen)

    votes = sum(in_threads(votes_of, range(trees_per_patch)))
    voters = trees_per_patch * np.outer(_cover(rows), _cover(columns))
    share = (votes / np.maximum(voters, 1))[MARGIN : MARGIN + height, MARGIN : MARGIN + width]
    # Votes scatter over neighbouring pixels, so shares are small. This spreads them out and keeps their order.
    missed = 1 - share.astype(np.float32).clip(0, 1)
    return np.asarray(1 - missed * missed * missed)


def _cover(patches: int) -> Array:
    """How many patches of a row vote on each pixel. A patch's rim does not: it lacks a neighbour to differ from."""
    return np.convolve(np.arange(2 * patches - 1) % 2 == 0, np.pad(np.ones(SIDE - 2), 1))


@compiled
def _descend(nodes: Array, sheet: Bytes, offsets: NDArray[np.uint64], trees: Array) -> NDArray[np.int64]:
    """The leaf that each patch reaches in its tree. Links are checked, because they come from a file.

    The patches of a row go down together, a level at a time, so that their waits for memory overlap.
    """
    values, leaves = sheet.ravel(), np.full(trees.shape, _DAMAGED, np.int64)
    size, places = np.float32(nodes.shape[1]), np.float32(offsets.size)
    for row in range(trees.shape[0]):
        columns, reached = np.arange(trees.shape[1]).astype(np.uint32), np.zeros(trees.shape[1], np.uint32)
        on_the_way = columns.size
        while on_the_way:
            count, on_the_way = on_the_way, 0
            for k in range(count):
                column, node = columns[k], reached[k]
                tree = trees[row, column]
                first, second, link = nodes[tree, node, FIRST], nodes[tree, node, SECOND], nodes[tree, node, LINK]
                if node + 1 <= link <= size - 2 and 0 <= first < places and 0 <= second < places:
                    start = np.uint64((row * sheet.shape[1] + column) * sheet.shape[2])
                    one, other = values[start + offsets[np.uint32(first)]], values[start + offsets[np.uint32(second)]]
                    above = np.float32(one) - np.float32(other) >= nodes[tree, node, THRESHOLD]
                    columns[on_the_way], reached[on_the_way] = column, np.uint32(link) + above
                    on_the_way += 1
                elif -size <= link <= 0:
                    leaves[row, column] = -link
    return leaves


@compiled
def _vote(stored: Array, trees: Array, leaves: Array, colors: Array, sharpen: int) -> Map:
    """Each leaf votes for the pixels on both sides of the borders between its segments."""
    votes = np.zeros(colors.shape[:2], np.float32)
    segments, border = np.empty(LEAF_WORDS * PIXELS_A_WORD, np.uint8), np.empty(AREA, np.uint8)
    means = np.empty((SEGMENTS, colors.shape[2] + 1), np.float32)
    for row in range(leaves.shape[0]):
        for column in range(leaves.shape[1]):
            if leaves[row, column] == 0:
                continue
            top, left = 2 * row, 2 * column
            leaf = stored[trees[row, column], leaves[row, column]]
            unpack_segments(leaf, segments)
            if sharpen:
                _mean_colors(segments, colors, top, left, means)
            for _ in range(sharpen):
                _move_border(segments, border, _list_border(segments, border), colors, top, left, means)
            for k in range(_list_border(segments, border)):
                votes[top + border[k] // SIDE, left + border[k] % SIDE] += leaf[LEAF_WORDS]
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
            means[segment, channel] /= means[segment, -1]  # a segment too small to be sampled gets NaN, and shrinks


@inlined
def _move_border(segments: Bytes, border: Bytes, count: int, colors: Array, top: int, left: int, means: Array) -> None:
    """Each listed pixel joins, of its own segment and its neighbours', the one whose mean colour is nearest."""
    for k in range(count):
        pixel = int(border[k])
        y, x = top + pixel // SIDE, left + pixel % SIDE
        # The choice waits in the upper bits, so that all pixels see their neighbours as they were.
        candidates = 0
        for step in (0, -SIDE, -1, 1, SIDE):
            candidates |= 1 << (segments[pixel + step] & _LOWER_BITS)
        best, least = int(segments[pixel]), np.float32(np.inf)
        for segment in range(SEGMENTS):
            if candidates >> segment & 1:
                distance = np.float32(0)
                for channel in range(colors.shape[2]):
                    distance += (colors[y, x, channel] - means[segment, channel]) ** 2
                if distance < least or (distance == least and segment == segments[pixel]):
                    best, least = segment, distance
        segments[pixel] |= best * SEGMENTS
    for k in range(count):
        segments[border[k]] //= SEGMENTS
