"""Pictures of truth as arrays: telling lines from masks, and ink from the ground."""

from collections.abc import Iterable
from typing import Literal

import cv2
import numpy as np

from caffe_compat.evaluation.thinning import thin
from caffe_compat.media import Array, Map

PictureKind = Literal["lines", "masks"]

_FAINT = 0.1  # of full contrast
_NOISY_SHARE = 0.15  # of a picture's pixels
_WIDEST_LINE = 12
_MOST_FLAT_TONES = 8


def ink(values: Array, lossy: bool = False) -> Map:
    """How strongly each pixel stands out from the ground, from 0 to 1.

    The ground may have any tone. Tones between it and full contrast are shares of annotators, except in a `lossy` file.
    """
    values = values.astype(np.float32)
    white = next((top for top in (1, 255) if values.max() <= top), 65535)
    ground = _ground(values)
    strength = np.minimum(np.abs(values - ground) / np.float32(max(ground, white - ground)), 1)
    faint = (strength > 0) & (strength < _FAINT)
    if lossy or (faint.mean() > _NOISY_SHARE and (strength.max() > 2 * _FAINT or ground > white / 2)):
        strength[faint] = 0
    if not (strongest := strength.max()):
        return np.asarray(strength, np.float32)
    if lossy or strength[strength > 0].min() == strongest:  # one ink, of whatever colour
        return np.asarray(strength >= strongest / 2, np.float32)
    return np.asarray(strength / strongest if strongest < _FAINT else strength, np.float32)  # counts of annotators


def kind_of(pictures: Iterable[Array], thick_lines: bool = True) -> PictureKind:
    """Lines cover little of a picture and vanish when eroded. With `thick_lines`, so may long, even strokes be."""
    marked = inner = pixels = 0
    for labels in pictures:
        labels = labels.astype(np.float32)
        flat = _is_flat(labels)
        tones = np.unique(labels).size
        if tones > _MOST_FLAT_TONES and np.unique(labels[flat]).size < tones / 2:  # shading, not numbered regions
            labels = (ink(labels) >= 0.5).astype(np.float32)
            flat = _is_flat(labels)
        foreground = labels != _most_common(labels)
        filled = int((foreground & flat).sum())
        inner += 0 if filled and thick_lines and _are_strokes(labels, foreground) else filled
        marked, pixels = marked + int(foreground.sum()), pixels + labels.size
    return "masks" if inner > marked / 4 or marked > 0.4 * pixels else "lines"


def line_width(lines: Array) -> float:
    """The mean width in pixels of what a boolean map marks."""
    if not (lines[:-1, :-1] & lines[1:, :-1] & lines[:-1, 1:] & lines[1:, 1:]).any():
        return 1.0
    middle = thin(lines)
    diagonal_steps = (middle[:-1, :-1] & middle[1:, 1:]).sum() + (middle[1:, :-1] & middle[:-1, 1:]).sum()
    return float(lines.sum() / (middle.sum() + (2**0.5 - 1) * diagonal_steps))


def _are_strokes(labels: Array, foreground: Array) -> bool:
    """One ink, nowhere much thicker than on average, in pieces far longer than they are wide."""
    marks = foreground.astype(np.uint8)
    thickest = 2 * cv2.distanceTransform(marks, cv2.DIST_L2, 3).max()
    if thickest > 3 * _WIDEST_LINE or np.ptp(labels[foreground]):
        return False
    width, pieces = line_width(foreground), cv2.connectedComponents(marks)[0] - 1
    return bool(width <= _WIDEST_LINE and thickest <= 3 * width and marks.sum() / pieces > 8 * width**2)


def _is_flat(labels: Array) -> Array:
    window = np.ones((5, 5), np.uint8)
    return np.asarray(cv2.erode(labels, window) == cv2.dilate(labels, window))


def _ground(values: Array) -> float:
    """The median, which noise does not move."""
    middle = (values.size - 1) // 2
    return 0.0 if np.count_nonzero(values) <= middle else float(np.partition(values, middle, axis=None)[middle])


def _most_common(labels: Array) -> float:
    values, counts = np.unique(labels, return_counts=True)
    return float(values[counts.argmax()])
