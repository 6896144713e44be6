"""Fitting cubic Bézier curves to a dense path."""

import numpy as np

from caffe_compat.jit import compiled
from caffe_compat.media import Array


@compiled
def fit_curves(path: Array, tolerance: float) -> Array:
    """Curves that join without a kink and pass within `tolerance` of each point of a path, given as x + iy.

    The result is the first point, then for each curve its two control points and its end.
    """
    last = len(path) - 1
    is_closed = path[0] == path[last]
    tangents, lengths = np.empty_like(path), np.zeros(len(path))
    for index in range(len(path)):
        before = index - 1 if index else (last - 1) * is_closed
        after = index + 1 if index < last else (1 if is_closed else last)
        tangents[index] = (path[after] - path[before]) / max(abs(path[after] - path[before]), 1e-9)
        lengths[index] = lengths[index - 1] + abs(path[index] - path[index - 1]) if index else 0

    fitted, count = np.empty(3 * last + 1, path.dtype), 1
    fitted[0] = path[0]
    start, stops = 0, [last]
    while stops:
        stop = stops[-1]
        length = max(lengths[stop] - lengths[start], 1e-9)
        first, second = path[start] + tangents[start] * length / 3, path[stop] - tangents[stop] * length / 3
        error = 0.0
        for index in range(start + 1, stop):
            t = (lengths[index] - lengths[start]) / length
            s = 1 - t
            point = s * s * (s * path[start] + 3 * t * first) + t * t * (3 * s * second + t * path[stop])
            error = max(error, abs(point - path[index]))
        if error > tolerance:
            stops.append((start + stop) // 2)
        else:
            fitted[count], fitted[count + 1], fitted[count + 2] = first, second, path[stop]
            start, count = stops.pop(), count + 3
    return fitted[:count]
