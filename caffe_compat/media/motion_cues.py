"""Evidence for motion boundaries, worked out from two frames and their flow in both directions."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from caffe_compat.jit import compiled

CUES = (
    *("du/dx", "du/dy", "dv/dx", "dv/dy"),
    *("u less its surroundings", "v less its surroundings", "speed"),
    *("round trip error in x", "round trip error in y"),
    *("warping error", "unexplained motion in x", "unexplained motion in y"),
    *("frame difference", "image gradient", "brightness change"),
)
_SURROUNDINGS_STEP = 16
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
    targets = _targets(flow)
    warped, returned = (
        cv2.remap(each, targets, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        for each in (next_frame, backward_flow)
    )
    coarse = cv2.resize(flow, (-(-width // _SURROUNDINGS_STEP), -(-height // _SURROUNDINGS_STEP)))
    surroundings = cv2.resize(cv2.GaussianBlur(coarse, (0, 0), 2.5), (width, height))
    grey = cv2.copyMakeBorder(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    padded = cv2.copyMakeBorder(flow, 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    cues = np.empty((len(CUES), height, width), np.int8)
    rows = (each.reshape(len(each), -1) for each in (frame, next_frame, warped, padded, returned, surroundings))
    _fill(cues, grey, *rows)
    return cues


@compiled
def _targets(flow: NDArray[Any]) -> NDArray[Any]:
    targets = np.empty_like(flow)
    for y in range(flow.shape[0]):
        for x in range(flow.shape[1]):
            targets[y, x, 0] = flow[y, x, 0] + _f32(x)
            targets[y, x, 1] = flow[y, x, 1] + _f32(y)
    return targets


@compiled
def _fill(cues: Any, grey: Any, frame: Any, following: Any, warped: Any, flow: Any, returned: Any, around: Any) -> None:
    """Rows hold their channels interleaved, and `grey` and `flow` have a border of one pixel."""
    count, height, width = cues.shape
    raw = np.empty((count, width), _f32)
    for y in range(height):
        above, level, below = flow[y], flow[y + 1], flow[y + 2]
        for x in range(width):
            u, v = level[2 * x + 2], level[2 * x + 3]
            raw[0, x], raw[1, x] = level[2 * x + 4] - level[2 * x], below[2 * x + 2] - above[2 * x + 2]
            raw[2, x], raw[3, x] = level[2 * x + 5] - level[2 * x + 1], below[2 * x + 3] - above[2 * x + 3]
            raw[4, x], raw[5, x] = (u - around[y, 2 * x]) * _f32(0.25), (v - around[y, 2 * x + 1]) * _f32(0.25)
            raw[6, x] = math.sqrt(u * u + v * v) * _f32(0.1)
            raw[7, x], raw[8, x] = (u + returned[y, 2 * x]) * _f32(0.5), (v + returned[y, 2 * x + 1]) * _f32(0.5)
        for x in range(width):
            change = error = difference = _f32(0)
            for channel in range(3):
                here = _f32(frame[y, 3 * x + channel])
                step = _f32(warped[y, 3 * x + channel]) - here
                change += step
                error += abs(step)
                difference += abs(_f32(following[y, 3 * x + channel]) - here)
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
