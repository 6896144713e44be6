"""Evidence for motion boundaries, worked out from two frames and their flow in both directions."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from caffe_compat.jit import compiled, inlined
from caffe_compat.lanes import LANES, load, load_bytes, store

CUES = (
    *("du/dx", "du/dy", "dv/dx", "dv/dy"),
    *("u less its surroundings", "v less its surroundings", "speed"),
    *("round trip error in x", "round trip error in y"),
    *("warping error", "unexplained motion in x", "unexplained motion in y"),
    *("frame difference", "image gradient", "brightness change"),
)
_SURROUNDINGS_STEP = 16
# Room for a whole vector of flow from the pixel after the last.
_RIGHT_RIM = LANES // 2
_f32 = np.float32


def motion_cues(
    frame: NDArray[Any], next_frame: NDArray[Any], flow: NDArray[Any], backward_flow: NDArray[Any]
) -> NDArray[np.int8]:
    """The maps named in CUES, as (15, H, W) whole numbers. Each is squashed so that 0.1 and 100 pixels both show.

    Frames are (H, W, 3) RGB from 0 to 255. Flows are (H, W, 2) in pixels.
    """
    height, width = frame.shape[:2]
    frame, next_frame = (
        np.ascontiguousarray(each if each.dtype == np.uint8 else np.rint(each), np.uint8)
        for each in (frame, next_frame)
    )
    flow, backward_flow = np.ascontiguousarray(flow, _f32), np.ascontiguousarray(backward_flow, _f32)
    coarse = cv2.resize(flow, (-(-width // _SURROUNDINGS_STEP), -(-height // _SURROUNDINGS_STEP)))
    surroundings = cv2.resize(cv2.GaussianBlur(coarse, (0, 0), 2.5), (width, height))
    rimmed = (
        cv2.copyMakeBorder(each, 1, 1, 1, _RIGHT_RIM, cv2.BORDER_REPLICATE)
        for each in (cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), next_frame, flow, backward_flow)
    )
    cues = np.empty((len(CUES), height, width), np.int8)
    _fill(cues, *(each.reshape(len(each), -1) for each in (frame, surroundings, *rimmed)))
    return cues


@inlined
def _between(top_left: Any, top_right: Any, bottom_left: Any, bottom_right: Any, across: Any, down: Any) -> Any:
    top, bottom = top_left + (top_right - top_left) * across, bottom_left + (bottom_right - bottom_left) * across
    return top + (bottom - top) * down


@inlined
def _follow(level: Any, y: int, following: Any, backward: Any, warped: Any, returned: Any) -> None:
    """Fills a row with the next frame's colours, and one with its backward flow, where this row's flow leads.

    A pixel takes a whole vector, whose spare lanes the next pixel overwrites.
    """
    height, width = len(following) - 2, len(level) // 2 - 1 - _RIGHT_RIM
    for x in range(width):
        column = min(max(_f32(0), _f32(x) + level[2 * x + 2]), _f32(width - 1))
        row = min(max(_f32(0), _f32(y) + level[2 * x + 3]), _f32(height - 1))
        across, down = column - _f32(int(column)), row - _f32(int(row))
        top, left = int(row) + 1, int(column) + 1
        a, b = load_bytes(following, (top, 3 * left)), load_bytes(following, (top, 3 * left + 3))
        c, d = load_bytes(following, (top + 1, 3 * left)), load_bytes(following, (top + 1, 3 * left + 3))
        store(warped, (3 * x,), _between(a, b, c, d, across, down))
        a, b = load(backward, (top, 2 * left)), load(backward, (top, 2 * left + 2))
        c, d = load(backward, (top + 1, 2 * left)), load(backward, (top + 1, 2 * left + 2))
        store(returned, (2 * x,), _between(a, b, c, d, across, down))


@compiled
def _fill(cues: Any, frame: Any, around: Any, grey: Any, following: Any, flow: Any, backward: Any) -> None:
    """Rows hold their channels interleaved. The last four arrays have a rim of one pixel, and more on the right."""
    count, height, width = cues.shape
    raw = np.empty((count, width), _f32)
    warped, returned = np.empty(3 * width + LANES, _f32), np.empty(2 * width + LANES, _f32)
    for y in range(height):
        _follow(flow[y + 1], y, following, backward, warped, returned)
        above, level, below = flow[y], flow[y + 1], flow[y + 2]
        for x in range(width):
            u, v = level[2 * x + 2], level[2 * x + 3]
            raw[0, x], raw[1, x] = level[2 * x + 4] - level[2 * x], below[2 * x + 2] - above[2 * x + 2]
            raw[2, x], raw[3, x] = level[2 * x + 5] - level[2 * x + 1], below[2 * x + 3] - above[2 * x + 3]
            raw[4, x], raw[5, x] = (u - around[y, 2 * x]) * _f32(0.25), (v - around[y, 2 * x + 1]) * _f32(0.25)
            raw[6, x] = math.sqrt(u * u + v * v) * _f32(0.1)
            raw[7, x], raw[8, x] = (u + returned[2 * x]) * _f32(0.5), (v + returned[2 * x + 1]) * _f32(0.5)
        for x in range(width):
            change = error = difference = _f32(0)
            for channel in range(3):
                here = _f32(frame[y, 3 * x + channel])
                step = np.rint(warped[3 * x + channel]) - here
                change += step
                error += abs(step)
                difference += abs(_f32(following[y + 1, 3 * x + 3 + channel]) - here)
            dx = _f32(grey[y + 1, x + 2]) - _f32(grey[y + 1, x])
            dy = _f32(grey[y + 2, x + 1]) - _f32(grey[y, x + 1])
            energy = dx * dx + dy * dy
            shift = change / (_f32(3) * energy + _f32(600))  # brightness constancy, solved along the gradient
            raw[9, x], raw[10, x], raw[11, x] = error * _f32(0.012), shift * dx, shift * dy
            raw[12, x], raw[13, x] = difference * _f32(0.015), math.sqrt(energy) * _f32(0.05)
            raw[14, x] = change * _f32(0.01)
        for cue in range(count):
            for x in range(width):
                size = abs(raw[cue, x]) + _f32(0.1)
                squashed = _f32(40) * raw[cue, x] * math.sqrt(math.sqrt(size)) / size
                cues[cue, y, x] = np.int32(min(max(squashed, _f32(-127)), _f32(127)))
