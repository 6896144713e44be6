"""One pyramid level's flow from overlapping patches, each of which looks for its place in the next frame."""

import math
from typing import Any

import cv2
import numpy as np

from caffe_compat.jit import compiled, inlined
from caffe_compat.lanes import LANES, load, splat, store, total
from caffe_compat.media import Array, Flow

PATCH = LANES
_STRIDE = 4
_NEWTON_STEPS = 2
# The rows and columns back to the patches whose motions a patch tries. The far ones do not overlap it.
_NEIGHBOURS = ((0, 1), (1, 0), (0, 4), (4, 0))
_f32 = np.float32
_AREA = _f32(PATCH * PATCH)
# Added to the Hessian's diagonal, so that plain patches and straight edges do not slide.
_DAMPING = _f32(500)
# In pixels. Motions that differ by less are not tried.
_SAME_MOTION = _f32(0.05)
# In the blend of patches, how much a whole patch's error counts against that of one pixel.
_PATCH_SHARE = _f32(3 / PATCH)
_GREY, _ACROSS, _DOWN = range(3)


def searched(frame: Array, following: Array, start: Array) -> Flow:
    """The frames are float32 (H, W), and at least a patch in size."""
    planes = np.empty((3, *frame.shape), _f32)
    planes[_GREY] = frame
    cv2.Sobel(frame, -1, 1, 0, planes[_ACROSS], scale=1 / 8)
    cv2.Sobel(frame, -1, 0, 1, planes[_DOWN], scale=1 / 8)
    padded = cv2.copyMakeBorder(following, PATCH, PATCH, PATCH, PATCH, cv2.BORDER_REPLICATE)
    rows, columns = (np.append(np.arange(0, side - PATCH, _STRIDE), side - PATCH) for side in frame.shape)
    return np.asarray(_blended(planes, padded, rows, columns, _matches(planes, padded, rows, columns, start)))


@inlined
def _place(padded: Any, y: int, x: int, u: Any, v: Any) -> Any:
    """Where a moved patch starts in `padded`: the row, the column, and the fraction of each."""
    down = min(max(_f32(0), _f32(y + PATCH) + v), _f32(padded.shape[0] - PATCH - 1))
    across = min(max(_f32(0), _f32(x + PATCH) + u), _f32(padded.shape[1] - PATCH - 1))
    return int(down), int(across), down - _f32(int(down)), across - _f32(int(across))


@inlined
def _in_view(planes: Any, y: int, x: int, u: Any, v: Any) -> Any:
    """A patch that a motion carries out of the frame is judged by the nearest one that stays inside."""
    bottom, right = planes.shape[1] - PATCH, planes.shape[2] - PATCH
    y, x = min(max(y, -int(v)), bottom - int(v)), min(max(x, -int(u)), right - int(u))
    return min(max(y, 0), bottom), min(max(x, 0), right)


@inlined
def _error(planes: Any, padded: Any, y: int, x: int, u: Any, v: Any) -> Any:
    y, x = _in_view(planes, y, x, u, v)
    return _compare(planes, padded, y, x, u, v)[0]


@inlined
def _difference(planes: Any, padded: Any, y: int, x: int, place: Any, row: int) -> Any:
    top, left, down, across = place
    above, below = load(padded, (top + row, left)), load(padded, (top + row + 1, left))
    above += (load(padded, (top + row, left + 1)) - above) * across
    below += (load(padded, (top + row + 1, left + 1)) - below) * across
    return above - load(planes, (_GREY, y + row, x)) + (below - above) * down


@inlined
def _compare(planes: Any, padded: Any, y: int, x: int, u: Any, v: Any) -> Any:
    """The squared error that is left without a change of brightness, that change, and the error's gradient."""
    place = _place(padded, y, x, u, v)
    sums = squares = across = down = splat(0)
    for row in range(PATCH):
        difference = _difference(planes, padded, y, x, place, row)
        sums += difference
        squares += difference * difference
        across += difference * load(planes, (_ACROSS, y + row, x))
        down += difference * load(planes, (_DOWN, y + row, x))
    change = total(sums) / _AREA
    return total(squares) - change * change * _AREA, change, total(across), total(down)


@inlined
def _descended(planes: Any, padded: Any, y: int, x: int, u: Any, v: Any) -> Any:
    """The motion and its error after Newton steps from (u, v), of which only those that help are taken."""
    y, x = _in_view(planes, y, x, u, v)
    xx = xy = yy = across = down = splat(0)
    for row in range(PATCH):
        dx, dy = load(planes, (_ACROSS, y + row, x)), load(planes, (_DOWN, y + row, x))
        xx, xy, yy, across, down = xx + dx * dx, xy + dx * dy, yy + dy * dy, across + dx, down + dy
    sum_x, sum_y = total(across), total(down)
    a, c = total(xx) - sum_x * sum_x / _AREA + _DAMPING, total(yy) - sum_y * sum_y / _AREA + _DAMPING
    b = total(xy) - sum_x * sum_y / _AREA
    inverse = _f32(1) / (a * c - b * b)
    best = u, v, _f32(np.inf)
    for _ in range(_NEWTON_STEPS):
        error, change, slope_x, slope_y = _compare(planes, padded, y, x, u, v)
        if error >= best[2]:
            break
        best = u, v, error
        slope_x, slope_y = slope_x - change * sum_x, slope_y - change * sum_y
        u, v = u - (c * slope_x - b * slope_y) * inverse, v - (a * slope_y - b * slope_x) * inverse
    return best


@compiled
def _matches(planes: Any, padded: Any, rows: Any, columns: Any, start: Any) -> Any:
    """Each patch's u, v and squared error, after a sweep from the top left and one back."""
    matches = np.empty((len(rows), len(columns), 3), _f32)
    for direction in (1, -1):
        for row in range(len(rows)):
            for column in range(len(columns)):
                i, j = (row, column) if direction > 0 else (len(rows) - 1 - row, len(columns) - 1 - column)
                y, x = rows[i], columns[j]
                is_new = direction > 0
                if is_new:
                    u, v = start[y + PATCH // 2, x + PATCH // 2, 0], start[y + PATCH // 2, x + PATCH // 2, 1]
                    least = _error(planes, padded, y, x, u, v)
                else:
                    u, v, least = matches[i, j, 0], matches[i, j, 1], matches[i, j, 2]
                for up, back in _NEIGHBOURS:
                    if up > row or back > column:
                        continue
                    other_i, other_j = i - direction * up, j - direction * back
                    other_u, other_v = matches[other_i, other_j, 0], matches[other_i, other_j, 1]
                    if abs(other_u - u) + abs(other_v - v) < _SAME_MOTION:
                        continue
                    error = _error(planes, padded, y, x, other_u, other_v)
                    if error < least:
                        u, v, least, is_new = other_u, other_v, error, True
                if is_new:
                    matches[i, j, 0], matches[i, j, 1], matches[i, j, 2] = _descended(planes, padded, y, x, u, v)
    return matches


@compiled
def _blended(planes: Any, padded: Any, rows: Any, columns: Any, matches: Any) -> Any:
    """Each pixel's mean of the patches over it, in which those that explain it well count far more."""
    _, height, width = planes.shape
    sums = np.zeros((height, 3, width), _f32)
    for i, y in enumerate(rows):
        # Patches that overlap take turns, since a load that spans two recent stores has to wait for them.
        for turn in range(PATCH // _STRIDE):
            for j in range(turn, len(columns), PATCH // _STRIDE):
                x, u, v = columns[j], matches[i, j, 0], matches[i, j, 1]
                place = _place(padded, y, x, u, v)
                doubt = _f32(1) + _PATCH_SHARE * math.sqrt(abs(matches[i, j, 2]))
                for row in range(PATCH):
                    weight = 1 / (abs(_difference(planes, padded, y, x, place, row)) + doubt)
                    weight = weight * weight * (weight * weight)
                    for plane, term in ((0, u), (1, v), (2, _f32(1))):
                        store(sums, (y + row, plane, x), load(sums, (y + row, plane, x)) + weight * term)
    flow = np.empty((height, 2 * width), _f32)
    for y in range(height):
        for x in range(width):
            flow[y, 2 * x], flow[y, 2 * x + 1] = sums[y, 0, x] / sums[y, 2, x], sums[y, 1, x] / sums[y, 2, x]
    return flow.reshape(height, width, 2)
