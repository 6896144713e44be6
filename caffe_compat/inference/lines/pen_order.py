"""Ordering paths so that a plotter's pen travels little between them."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial import KDTree

from caffe_compat.media import Array

_CANDIDATES = 16


def in_pen_order(paths: Sequence[Array]) -> Iterator[Array]:
    """From the top left corner, always the path with the nearest end, turned round if that end is its last."""
    if not paths:
        return
    ends = np.array([path[side] for path in paths for side in (0, -1)])  # path n has the ends 2n and 2n + 1
    is_free = np.ones(len(ends), bool)
    tree, in_tree = KDTree(ends), np.arange(len(ends))
    neighbours = tree.query(ends, min(_CANDIDATES, len(ends)))[1]
    near, pen = in_tree[:0], np.zeros(2)
    for done in range(len(paths)):
        count = _CANDIDATES
        while not is_free[near].any():
            if len(in_tree) > 3 * (len(paths) - done):  # a third of the tree's ends are used up
                in_tree = np.flatnonzero(is_free)
                tree = KDTree(ends[in_tree])
            count *= 4
            near = in_tree[tree.query(pen, min(count, len(in_tree)))[1]]
        start = near[is_free[near].argmax()]
        is_free[start] = is_free[start ^ 1] = False
        near, pen = neighbours[start ^ 1], ends[start ^ 1]
        yield paths[start // 2][:: -1 if start % 2 else 1]
