"""Non-maximum suppression of soft boundary maps, as in Dollár's Structured Edges toolbox."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError
from caffe_compat.jit import compiled, inlined
from caffe_compat.media import Map
from caffe_compat.media.blur import triangle_blur

FADED_BORDER = 5
MARGIN = np.float32(1.01)  # a neighbour must be this much stronger to suppress a pixel


def unit_range(soft: NDArray[Any]) -> NDArray[np.floating[Any]]:
    """An (H, W) map as floats from 0 to 1. Unsigned 8-bit and 16-bit maps are divided by their largest value."""
    soft = np.asarray(soft)
    if soft.ndim != 2 or not soft.size or soft.dtype.kind not in "buif":
        raise CaffeCompatError(f"a boundary map must hold numbers in the shape (H, W), not {soft.dtype} {soft.shape}")
    if soft.dtype.kind == "u" and soft.dtype.itemsize <= 2:
        return np.asarray(soft / (256**soft.dtype.itemsize - 1))
    lowest, highest = soft.min(), soft.max()
    if not -1e-3 <= lowest <= highest <= 1 + 1e-3:
        raise CaffeCompatError(f"a boundary map must lie between 0 and 1, but this one runs from {lowest} to {highest}")
    return soft if soft.dtype == np.float32 else soft.astype(np.float64)


def suppress(soft: NDArray[Any], *, benchmark: bool = False) -> Map:
    """Keep the ridges of an (H, W) map (floats from 0 to 1, or 8 or 16 bits) and zero the rest. Gives float32.

    With `benchmark`, two habits of the BSDS protocol are kept that only spoil a picture: the outer five pixels fade to
    zero, and a perfectly level ridge stays thick, because its direction is taken from the sign of a zero.
    """
    edges = triangle_blur(np.ascontiguousarray(unit_range(soft), np.float32), 1)
    if min(edges.shape) < 2:
        return edges
    along_y, along_x = np.gradient(triangle_blur(edges, 4))
    yy, xy = np.gradient(along_y)
    lean = np.sign(-xy) if benchmark else np.copysign(np.float32(1), -xy)
    ridges = _keep_ridges(edges, np.gradient(along_x, axis=1) + np.float32(1e-5), yy * lean)
    if benchmark:
        width = min(FADED_BORDER, min(ridges.shape) // 2)
        for side in (ridges.T, ridges.T[::-1], ridges, ridges[::-1]):
            side[:width] *= (np.arange(width, dtype=np.float32) / np.float32(width))[:, None]
    return ridges


@inlined
def _bilinear(image: Map, x: np.float32, y: np.float32) -> Any:
    x = min(max(x, np.float32(0)), np.float32(image.shape[1] - 1.001))
    y = min(max(y, np.float32(0)), np.float32(image.shape[0] - 1.001))
    row, column = min(int(y), image.shape[0] - 2), min(int(x), image.shape[1] - 2)
    across, down = x - np.float32(column), y - np.float32(row)
    upper = image[row, column] + across * (image[row, column + 1] - image[row, column])
    lower = image[row + 1, column] + across * (image[row + 1, column + 1] - image[row + 1, column])
    return upper + down * (lower - upper)


@compiled
def _keep_ridges(edges: Map, normal_x: Map, normal_y: Map) -> Map:
    """Zero each pixel that is weaker than the map one step away along its normal, on either side."""
    ridges = edges.copy()
    for row in range(edges.shape[0]):
        for column in range(edges.shape[1]):
            if edges[row, column] == 0:
                continue
            dx, dy = normal_x[row, column], normal_y[row, column]
            length = np.sqrt(dx * dx + dy * dy)
            dx, dy = (dx / length, dy / length) if length > 0 else (np.float32(1), np.float32(0))
            x, y = np.float32(column), np.float32(row)
            if edges[row, column] * MARGIN < max(_bilinear(edges, x + dx, y + dy), _bilinear(edges, x - dx, y - dy)):
                ridges[row, column] = 0
    return ridges
