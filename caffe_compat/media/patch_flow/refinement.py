"""Variational refinement of a flow: the picture's gradient should stay as it is, and the flow be piecewise smooth.

Both terms are robust, so the linear system is weighted afresh a few times. Red-black over-relaxation solves it, for
which a row's even and odd columns lie apart: the system is (row, parity, plane, column), with side margins.
"""

from typing import Any

import cv2
import numpy as np

from caffe_compat.jit import compiled, inlined
from caffe_compat.lanes import LANES, load, load_alternate, root, store
from caffe_compat.media import Array, Flow

_REWEIGHTINGS, _SWEEPS = 3, 4
_OVERRELAXATION = 1.85
_SMOOTHNESS = 1.5
# Errors well under 0.01 pixels count by their square, and larger ones by their size.
_ROBUST_FROM = 0.01**2
# In grey levels, squared. Curvature below this is noise.
_NOISE = 1.0
_REACH = 2
# The system's planes: the flow, its ties to the right and below, and each pixel's own two equations.
_U, _V, _RIGHT, _BELOW, _STEP_U, _STEP_V, _CROSS, _PULL_U, _PULL_V = range(9)
# Two constraints, a u + b v + c = 0, with the planes a, b and c each.
_ALONG_X, _ALONG_Y, _PLANES = 9, 12, 15
# A weighting and the half sweeps after it.
_STEPS = 1 + 2 * _SWEEPS
# The rows in work take turns in so many places.
_RING = 1 << (_REWEIGHTINGS * _STEPS + 1).bit_length()


def refined(frame: Array, following: Array, flow: Flow) -> Flow:
    """The frames are float32 (H, W), and the flow is finite."""
    width = frame.shape[1]
    columns = -(-width // (2 * LANES)) * LANES
    warped = cv2.remap(following, flow, None, cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP, None, cv2.BORDER_REPLICATE)
    mean, change = (
        cv2.copyMakeBorder(each, _REACH, _REACH, _REACH, 2 * columns - width + _REACH + 1, cv2.BORDER_REPLICATE)
        for each in (cv2.addWeighted(frame, 0.5, warped, 0.5, 0), warped - frame)
    )
    system = np.zeros((_RING, 2, _PLANES, columns + 2 * LANES), np.float32)
    has_right = (np.arange(-2 * LANES, 2 * columns) < width - 1).reshape(-1, 2).T.astype(np.float32, order="C")
    return np.asarray(_solved(system, flow, mean, change, has_right))


@compiled
def _solved(system: Any, flow: Any, mean: Any, change: Any, has_right: Any) -> Any:
    """Every step follows the one before it at a row's distance, so that a row is finished while it is in the cache."""
    height, width, _ = flow.shape
    result, columns = np.empty_like(flow), range(LANES, system.shape[3] - LANES, LANES)
    for front in range(height + _REWEIGHTINGS * _STEPS):
        if front < height:
            for x in range(width):
                system[front % _RING, x & 1, _U, LANES + (x >> 1)] = flow[front, x, 0]
                system[front % _RING, x & 1, _V, LANES + (x >> 1)] = flow[front, x, 1]
        for step in range(max(front - height, 0), min(front, _REWEIGHTINGS * _STEPS)):
            y = front - 1 - step
            if step % _STEPS:
                for x in columns:
                    _relax(system, y, (y + step % _STEPS + 1) & 1, x)
                continue
            for parity in range(2):
                for x in columns:
                    if step == 0:
                        _linearise(system, mean, change, y, parity, x)
                    _tie(system, y, parity, x, load(has_right, (parity, x)), y < height - 1)
            for parity in range(2):
                for x in columns:
                    _weigh(system, y, parity, x)
        y = front - _REWEIGHTINGS * _STEPS
        if y >= 0:
            for x in range(width):
                result[y, x, 0] = system[y % _RING, x & 1, _U, LANES + (x >> 1)]
                result[y, x, 1] = system[y % _RING, x & 1, _V, LANES + (x >> 1)]
    return result


@inlined
def _read(system: Any, y: int, parity: int, plane: int, x: int) -> Any:
    return load(system, (y & (_RING - 1), parity, plane, x))


@inlined
def _write(system: Any, y: int, parity: int, plane: int, x: int, vector: Any) -> None:
    store(system, (y & (_RING - 1), parity, plane, x), vector)


@inlined
def _linearise(system: Any, mean: Any, change: Any, y: int, parity: int, x: int) -> None:
    """Writes the two constraints, scaled so that their errors are in pixels."""
    row, column = y + _REACH, 2 * (x - LANES) + parity + _REACH

    def at(picture: Any, down: int, across: int) -> Any:
        return load_alternate(picture, (row + down, column + across))

    xx, yy = (
        at(mean, 0, 2) + at(mean, 0, -2) - 2 * at(mean, 0, 0),
        at(mean, 2, 0) + at(mean, -2, 0) - 2 * at(mean, 0, 0),
    )
    xy = at(mean, 1, 1) + at(mean, -1, -1) - at(mean, 1, -1) - at(mean, -1, 1)
    xt, yt = 2 * (at(change, 0, 1) - at(change, 0, -1)), 2 * (at(change, 1, 0) - at(change, -1, 0))
    u, v = _read(system, y, parity, _U, x), _read(system, y, parity, _V, x)
    for plane, a, b, c in ((_ALONG_X, xx, xy, xt), (_ALONG_Y, xy, yy, yt)):
        scale = 1 / root(a * a + b * b + _NOISE)
        _write(system, y, parity, plane, x, a * scale)
        _write(system, y, parity, plane + 1, x, b * scale)
        _write(system, y, parity, plane + 2, x, (c - a * u - b * v) * scale)


@inlined
def _tie(system: Any, y: int, parity: int, x: int, has_right: Any, has_below: bool) -> None:
    """Ties pixels to their neighbours, less so where the flow jumps."""
    u, v = _read(system, y, parity, _U, x), _read(system, y, parity, _V, x)
    ux, vx = _read(system, y, 1 - parity, _U, x + parity) - u, _read(system, y, 1 - parity, _V, x + parity) - v
    uy, vy = _read(system, y + 1, parity, _U, x) - u, _read(system, y + 1, parity, _V, x) - v
    below = np.float32(has_below)
    weight = _SMOOTHNESS / root((ux * ux + vx * vx) * has_right + (uy * uy + vy * vy) * below + _ROBUST_FROM)
    _write(system, y, parity, _RIGHT, x, weight * has_right)
    _write(system, y, parity, _BELOW, x, weight * below)


@inlined
def _ties(system: Any, y: int, parity: int, x: int) -> Any:
    """To the right, to the left, below and above."""
    right, left = _read(system, y, parity, _RIGHT, x), _read(system, y, 1 - parity, _RIGHT, x + parity - 1)
    return right, left, _read(system, y, parity, _BELOW, x), _read(system, y - 1, parity, _BELOW, x)


@inlined
def _weigh(system: Any, y: int, parity: int, x: int) -> None:
    """Writes the pixels' normal equations, in which a constraint that is far from met counts little."""

    def at(plane: int) -> Any:
        return _read(system, y, parity, plane, x)

    a, b, c, d, e, f = (
        at(_ALONG_X),
        at(_ALONG_X + 1),
        at(_ALONG_X + 2),
        at(_ALONG_Y),
        at(_ALONG_Y + 1),
        at(_ALONG_Y + 2),
    )
    error_x, error_y = a * at(_U) + b * at(_V) + c, d * at(_U) + e * at(_V) + f
    weight = 1 / root(error_x * error_x + error_y * error_y + _ROBUST_FROM)
    right, left, below, above = _ties(system, y, parity, x)
    ties = right + left + below + above
    _write(system, y, parity, _STEP_U, x, _OVERRELAXATION / (weight * (a * a + d * d) + ties))
    _write(system, y, parity, _STEP_V, x, _OVERRELAXATION / (weight * (b * b + e * e) + ties))
    _write(system, y, parity, _CROSS, x, weight * (a * b + d * e))
    _write(system, y, parity, _PULL_U, x, weight * (a * c + d * f))
    _write(system, y, parity, _PULL_V, x, weight * (b * c + e * f))


@inlined
def _relax(system: Any, y: int, parity: int, x: int) -> None:
    right, left, below, above = _ties(system, y, parity, x)

    def relaxed(plane: int, other: Any) -> Any:
        pull = right * _read(system, y, 1 - parity, plane, x + parity) - _read(system, y, parity, _PULL_U + plane, x)
        pull += left * _read(system, y, 1 - parity, plane, x + parity - 1)
        pull += below * _read(system, y + 1, parity, plane, x) + above * _read(system, y - 1, parity, plane, x)
        pull -= _read(system, y, parity, _CROSS, x) * other
        kept = _read(system, y, parity, plane, x) * (1 - _OVERRELAXATION)
        return kept + pull * _read(system, y, parity, _STEP_U + plane, x)

    u = relaxed(_U, _read(system, y, parity, _V, x))
    v = relaxed(_V, u)
    _write(system, y, parity, _U, x, u)
    _write(system, y, parity, _V, x, v)
