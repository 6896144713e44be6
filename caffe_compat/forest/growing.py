"""Growing structured trees.

At each node the patches are put into two classes by the main axis of their segmentations, and the node takes the test
that parts those classes best. The classes change from node to node, which is why no library's trees will do.
"""

import logging
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_compat.forest.patches import SIGNATURE_BITS, Patches, PatchPool
from caffe_compat.forest.trees import (
    AREA,
    FIRST,
    GRID,
    LEAF_WORDS,
    LINK,
    SECOND,
    SIDE,
    THRESHOLD,
    Bytes,
    Forest,
    place_offsets,
)
from caffe_compat.jit import compiled, inlined
from caffe_compat.media import Array
from caffe_compat.threads import in_threads

logger = logging.getLogger(__name__)

EXAMINED = 16384  # a node chooses its test on at most this many patches, so counts fit 16 bits
AXIS_PATCHES = 256
LEAST_WEIGHT = 0.1  # a leaf that is less sure than this says nothing, which saves time and room
THRESHOLDS = 8  # tried for each feature: its values in as many random patches

Shorts = NDArray[np.int16]


class Recipe(NamedTuple):
    patches: int
    positive_share: float
    features_per_node: int
    min_leaf: int


def grow(forest: Forest, pool: PatchPool, recipe: Recipe, seed: int) -> None:
    """Fill `forest`, a tree on each core. The same seed gives the same forest."""

    def grow_one(tree: int) -> tuple[int, int]:
        rng = np.random.default_rng([seed, tree])
        patches = pool.draw(recipe.patches, recipe.positive_share, rng)
        forest.nodes[tree], forest.leaves[tree] = 0, 0
        sheet = (pool.sheet.ravel(), place_offsets(pool.sheet))
        stored = (forest.nodes[tree], forest.leaves[tree])
        return patches.rows.size, _grow_tree(*stored, *sheet, patches, recipe.features_per_node, recipe.min_leaf, rng)

    for tree, (patches, leaves) in enumerate(in_threads(grow_one, range(len(forest.nodes))), 1):
        logger.info("Tree %d of %d: %d patches, %d leaves with a boundary", tree, len(forest.nodes), patches, leaves)


@compiled
def _grow_tree(
    nodes: Array,
    leaves: Array,
    sheet: Bytes,
    offsets: Array,
    patches: Patches,
    features: int,
    min_leaf: int,
    rng: np.random.Generator,
) -> int:
    """Depth first, so that a small node's patches stay in the cache. Gives the number of leaves."""
    starts, rows = patches.starts, patches.rows
    bits = np.empty((EXAMINED, SIGNATURE_BITS), np.int16)
    waiting = [(0, 0, rows.size)]
    node_count = leaf_count = 1
    while waiting:
        node, begin, end = waiting.pop()
        examined = begin + np.arange(min(end - begin, EXAMINED)) * (end - begin) // min(end - begin, EXAMINED)
        if not rows[examined].any():
            continue
        _unpack_signatures(patches.signatures, rows[examined], bits)
        # Every waiting node may need a leaf. When room runs short, larger nodes stop, so that the last get their share.
        room = min(len(leaves) - leaf_count - len(waiting) - 1, (len(nodes) - node_count) // 2)
        if room > 0 and end - begin >= max(2 * min_leaf, (rows.size - begin) / room):
            classes = _two_classes(bits[: examined.size], rng)
            first, second = _draw_features(features, offsets.size // AREA, rng)
            best, threshold = _best_test(
                sheet, starts[examined], classes, offsets[first], offsets[second], min_leaf, rng
            )
            if best >= 0:
                test = (offsets[first[best]], offsets[second[best]], threshold)
                middle = begin + _partition(sheet, starts[begin:end], rows[begin:end], *test)
                nodes[node, FIRST], nodes[node, SECOND] = first[best], second[best]
                nodes[node, THRESHOLD], nodes[node, LINK] = threshold, node_count
                waiting.extend([(node_count + 1, middle, end), (node_count, begin, middle)])
                node_count += 2
                continue
        typical, weight = _typical_boundary(bits[: examined.size])
        if weight >= LEAST_WEIGHT:
            leaves[leaf_count, :LEAF_WORDS], leaves[leaf_count, LEAF_WORDS] = (
                patches.segments[rows[examined[typical]]],
                weight,
            )
            nodes[node, LINK] = -leaf_count
            leaf_count += 1
    return leaf_count - 1


@compiled
def _unpack_signatures(signatures: Array, rows: Array, bits: Shorts) -> None:
    for patch, row in enumerate(rows):
        for word in range(SIGNATURE_BITS // 32):
            packed = signatures[row, word]
            for bit in range(32):
                bits[patch, 32 * word + bit] = (packed >> bit) & 1


@inlined
def _project(bits: Shorts, patch: int, weights: Shorts) -> int:
    total = np.int32(0)
    for bit in range(SIGNATURE_BITS):
        total = np.int32(total + np.int32(bits[patch, bit]) * np.int32(weights[bit]))
    return int(total)


@compiled
def _typical_boundary(bits: Shorts) -> tuple[int, float]:
    """The patch whose signature, times a weight, is nearest to the mean signature; and that weight."""
    totals = np.zeros(SIGNATURE_BITS, np.int16)
    for patch in range(len(bits)):
        for bit in range(SIGNATURE_BITS):
            totals[bit] += bits[patch, bit]
    typical, weight, most_explained = 0, 0.0, 0.0
    for patch in range(len(bits)):
        shared, own = _project(bits, patch, totals) / len(bits), max(_project(bits, patch, bits[patch]), 1)
        if shared * shared / own > most_explained:
            typical, weight, most_explained = patch, shared / own, shared * shared / own
    return typical, weight


@compiled
def _two_classes(bits: Shorts, rng: np.random.Generator) -> NDArray[np.bool_]:
    """On which side of the mean each patch lies along the first principal axis, found by power iteration."""
    some = np.arange(0, len(bits), -(-len(bits) // AXIS_PATCHES))
    axis = (rng.random(SIGNATURE_BITS) * 2000 - 1000).astype(np.int16)
    total = np.empty(SIGNATURE_BITS, np.float32)
    for _ in range(4):
        along = np.array([_project(bits, int(patch), axis) for patch in some])
        mean = along.mean()
        total[:] = 0
        for k, patch in enumerate(some):
            weight = np.float32(along[k] - mean)
            for bit in range(SIGNATURE_BITS):
                total[bit] += weight * np.float32(bits[patch, bit])
        if total.any():
            axis = (total * (1000 / np.abs(total).max())).astype(np.int16)
    along = np.array([_project(bits, patch, axis) for patch in range(len(bits))])
    return np.asarray(along > along.mean())


@compiled
def _draw_features(count: int, depth: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The two places of each feature. The first half are single values, and the rest differences between cells."""
    channels, side = depth // 2, len(GRID)
    first, second = np.empty(count, np.int64), np.full(count, depth - 1)
    for k in range(count):
        channel = int(rng.random() * channels)
        if k < count // 2:
            first[k] = int(rng.random() * AREA) * depth + channel
        else:
            one = int(rng.random() * side**2)
            other = (one + 1 + int(rng.random() * (side**2 - 1))) % side**2
            first[k] = (GRID[one // side] * SIDE + GRID[one % side]) * depth + channels + channel
            second[k] = (GRID[other // side] * SIDE + GRID[other % side]) * depth + channels + channel
    return first, second


@inlined
def _measure(sheet: Bytes, start: np.uint64, first: Array, second: Array, values: Shorts) -> None:
    singles = values.size // 2
    for k in range(singles):
        values[k] = sheet[start + first[k]]
    for k in range(np.uint64(singles), np.uint64(values.size)):
        values[k] = np.int16(sheet[start + first[k]]) - np.int16(sheet[start + second[k]])


@compiled
def _best_test(
    sheet: Bytes, starts: Array, classes: Array, first: Array, second: Array, min_leaf: int, rng: np.random.Generator
) -> tuple[int, int]:
    """The feature and threshold that leave the least Gini impurity, or -1 if none lowers it."""
    size, ones, features = starts.size, classes.sum(), first.size
    if ones == 0 or ones == size:
        return -1, 0
    thresholds, values = np.empty((THRESHOLDS, features), np.int16), np.empty(features, np.int16)
    for trial in range(THRESHOLDS):
        _measure(sheet, starts[int((trial + rng.random()) * size / THRESHOLDS)], first, second, thresholds[trial])
    below = np.zeros((2, THRESHOLDS, features), np.int16)
    for patch in range(size):
        _measure(sheet, starts[patch], first, second, values)
        side = int(classes[patch])
        for trial in range(THRESHOLDS):
            for k in range(features):
                below[side, trial, k] += np.int16(values[k] < thresholds[trial, k])

    # The fall in impurity is in proportion to (ones below - as many as chance would put there)^2 / (below * above).
    zeros_below, ones_below = below[0].ravel(), below[1].ravel()
    gains, share, total = np.empty(ones_below.size, np.float32), np.float32(ones / size), np.float32(size)
    for k in range(gains.size):
        count = np.float32(zeros_below[k]) + np.float32(ones_below[k])
        excess = np.float32(ones_below[k]) - share * count
        gains[k] = excess * excess / (count * (total - count)) if min(count, total - count) >= min_leaf else 0
    best = int(gains.view(np.int32).argmax())  # floats that are not negative sort as their bits do, and faster
    return (best % features, thresholds.ravel()[best]) if gains[best] > 1e-9 else (-1, 0)


@compiled
def _partition(sheet: Bytes, starts: Array, rows: Array, first: np.uint64, second: np.uint64, threshold: int) -> int:
    """Move the patches below the threshold to the front, keeping both sides in order, and count them."""
    below = np.array([np.int16(sheet[start + first]) - np.int16(sheet[start + second]) < threshold for start in starts])
    order = np.concatenate((np.flatnonzero(below), np.flatnonzero(~below)))
    starts[:], rows[:] = starts[order], rows[order]
    return int(below.sum())
