"""Paints layers, back to front, into two frames and the truth of the first."""

import math
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import cv2
import numpy as np

from caffe_compat.data.synthetic.motion import Motion
from caffe_compat.jit import compiled
from caffe_compat.media import Array

_GRID_STEP = 4


@dataclass
class Sprite:
    """A flat piece of a scene as the first frame sees it."""

    pixels: Array
    """(H, W, 4) uint8: colour and coverage."""
    corner: Array
    """Where its top left pixel is, as whole x and y."""
    motion: Motion
    owner: int | None
    """The object that it is part of. Shadows and haze have none, and leave the truth alone."""
    defocus: float = 0.0


@dataclass
class Rendering:
    frames: list[Array]
    """The first frame, the next, and perhaps the previous."""
    flow: Array
    objects: Array
    moving: Array | None = None
    """Where the things are that visibly move by themselves."""


def render(layers: list[Sprite], size: tuple[int, int], shutter: float = 0.0, previous: bool = False) -> Rendering:
    """`shutter` is the share of the time between the frames over which motion blurs. The `previous` frame undoes it."""
    frames = np.zeros((2 + previous, *size, 3), np.uint8)
    flow, objects = np.zeros((*size, 2), np.float32), np.zeros(size, np.uint8)
    for layer in layers:
        extent = np.array(layer.pixels.shape[1::-1])
        outline = layer.corner + extent * np.mgrid[0:1:5j, 0:1:5j].reshape(2, -1).T
        both_ways = layer.motion.forwards, layer.motion.backwards
        if layer.owner is not None and (box := _visible(layer.corner, layer.corner + extent, size)):
            covered = (layer.pixels[..., 3][_moved(box, -layer.corner)] > 127).view(np.uint8)
            cv2.copyTo(_displacement(layer.motion.forwards, box), covered, flow[box])
            np.putmask(objects[box], covered.view(bool), layer.owner)

        pixels, margin = _blurred(layer, (layer.motion.forwards(outline) - outline).mean(0) * shutter)
        corner = layer.corner - margin
        if box := _visible(corner, corner + pixels.shape[1::-1], size):
            _paint(frames[0], pixels[_moved(box, -corner)], box[0].start, box[1].start)
        border = cv2.BORDER_REFLECT_101 if layer is layers[0] else cv2.BORDER_CONSTANT
        for frame, (there, back) in zip(frames[1:], permutations(both_ways), strict=False):
            reach = there(outline)
            if box := _visible(reach.min(0) - margin - 4, reach.max(0) + margin + 4, size):
                sources = _displacement(back, box)
                _add_positions(sources, box[1].start - corner[0], box[0].start - corner[1])
                seen = cv2.remap(pixels, sources, None, cv2.INTER_LINEAR, borderMode=border)
                _paint(frame, seen, box[0].start, box[1].start)
    return Rendering(list(frames), flow, objects)


_Box = tuple[slice, slice]


def _visible(low: Array, high: Array, size: tuple[int, int]) -> _Box | None:
    left, top = max(math.floor(low[0]), 0), max(math.floor(low[1]), 0)
    right, bottom = min(math.ceil(high[0]), size[1]), min(math.ceil(high[1]), size[0])
    return (slice(top, bottom), slice(left, right)) if left < right and top < bottom else None


def _moved(box: _Box, by: Array) -> _Box:
    return slice(box[0].start + by[1], box[0].stop + by[1]), slice(box[1].start + by[0], box[1].stop + by[0])


def _displacement(mapping: Any, box: _Box) -> Array:
    """How far `mapping` moves each pixel of the box. Being smooth, it is worked out on a grid and interpolated."""
    step = _GRID_STEP
    rows, columns = (np.arange(side.start - step, side.stop + step, step) + (step - 1) / 2 for side in box)
    grid = np.empty((len(rows), len(columns), 2))
    grid[..., 0], grid[..., 1] = columns, rows[:, None]
    points = grid.reshape(-1, 2)
    coarse = (mapping(points) - points).astype(np.float32).reshape(grid.shape)
    dense: Array = cv2.resize(coarse, None, fx=step, fy=step)
    return dense[step : step + box[0].stop - box[0].start, step : step + box[1].stop - box[1].start]


def _blurred(layer: Sprite, smear: Array) -> tuple[Array, int]:
    """The layer's pixels out of focus and smeared along a vector, and the margin that this added."""
    length = float(np.hypot(*smear))
    if length < 1.5 and not layer.defocus:
        return layer.pixels, 0
    margin = math.ceil(length / 2 + 2 * layer.defocus)
    pixels = cv2.copyMakeBorder(layer.pixels, margin, margin, margin, margin, cv2.BORDER_REPLICATE)
    if layer.defocus:
        pixels = cv2.GaussianBlur(pixels, (0, 0), layer.defocus)
    # Each averaging of two shifted copies doubles the number of exposures.
    while np.hypot(*smear) >= 1.5:
        x, y = np.rint(smear / 4).astype(int) if np.abs(smear).max() > 2 else (0, 0)
        if x == y == 0:
            return cv2.GaussianBlur(pixels, (3, 3), 0.55), margin
        height, width = pixels.shape[0] - 2 * abs(y), pixels.shape[1] - 2 * abs(x)
        early, late = (pixels[abs(y) + s * y :, abs(x) + s * x :][:height, :width] for s in (-1, 1))
        pixels[abs(y) :, abs(x) :][:height, :width] = cv2.addWeighted(early, 0.5, late, 0.5, 0)
        smear = smear / 2
    return pixels, margin


@compiled
def _add_positions(displacement: Array, left: int, top: int) -> None:
    for y in range(displacement.shape[0]):
        for x in range(displacement.shape[1]):
            displacement[y, x, 0] += left + x
            displacement[y, x, 1] += top + y


@compiled
def _paint(frame: Array, pixels: Array, top: int, left: int) -> None:
    for y in range(pixels.shape[0]):
        for x in range(pixels.shape[1]):
            cover = np.int64(pixels[y, x, 3])
            if cover > 0:
                for c in range(3):
                    mixed = cover * pixels[y, x, c] + (255 - cover) * frame[top + y, left + x, c]
                    frame[top + y, left + x, c] = (mixed + 127) // 255
