"""`dis-newton`: dense inverse search (Kroeger et al. 2016) in a form that is quick enough for video.

Each patch takes two Newton steps, tries the motions of near and far neighbours, and counts by how well it fits.
"""

import math

import cv2
import numpy as np

from caffe_compat.media import Array, Flow
from caffe_compat.media.patch_flow.refinement import refined
from caffe_compat.media.patch_flow.search import PATCH, searched

# The coarsest level is about so many patches long, which finds motions of up to a quarter of the frame.
_PATCHES_AT_TOP = 4


def patch_flow(first: Array, second: Array) -> Flow:
    """Between grey frames of 48 pixels a side or more. It is worked out at half their size."""
    height, width = first.shape
    longest, shortest = max(height, width) / PATCH, min(height, width) / PATCH
    depth = min(round(math.log2(longest / _PATCHES_AT_TOP)), int(math.log2(shortest)))
    flow = np.zeros((1, 1, 2), np.float32)
    for frame, following in zip(_pyramid(first, depth), _pyramid(second, depth), strict=True):
        flow = searched(frame, following, cv2.resize(flow, frame.shape[::-1]))
        flow = 2 * refined(frame, following, flow)
    return np.asarray(cv2.resize(flow, (width, height)))


def _pyramid(grey: Array, depth: int) -> list[Array]:
    """From the coarsest level to half size."""
    levels: list[Array] = [grey.astype(np.float32)]
    for _ in range(depth):
        height, width = levels[-1].shape
        # OpenCV's bilinear halving averages four pixels, and is quicker at odd sizes than its area method.
        levels.append(cv2.resize(levels[-1], (width // 2, height // 2)))
    return levels[:0:-1]
