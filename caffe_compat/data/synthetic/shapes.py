"""Random outlines, as polygons in the frame's coordinates."""

import math

import cv2
import numpy as np

from caffe_compat.data.augment import log_uniform
from caffe_compat.data.synthetic.motion import heading
from caffe_compat.media import Array

_SUBPIXEL_BITS = 4
MARGIN = 3
"""Empty pixels around a mask, so that resampling and blur see it end."""


def _circle(angles: Array) -> Array:
    return np.stack([np.cos(angles), np.sin(angles)], -1)


def _placed(rng: np.random.Generator, points: Array, centre: Array, radius: float) -> Array:
    angle, slenderness = rng.uniform(0, 2 * math.pi), math.sqrt(log_uniform(rng, 1, 3.5))
    axes = np.array([heading(angle) * slenderness, heading(angle + math.pi / 2) / slenderness])
    return np.asarray(centre + radius * points @ axes)


def blob(rng: np.random.Generator, centre: Array, radius: float) -> Array:
    """From egg-smooth to ragged."""
    angles, orders = np.linspace(0, 2 * math.pi, 160, endpoint=False), np.arange(2, 32)
    strengths = rng.normal(0, rng.uniform(0.15, 0.6), len(orders)) / orders ** rng.uniform(1.1, 2.2)
    radii = np.exp(np.cos(angles[:, None] * orders + rng.uniform(0, 2 * math.pi, len(orders))) @ strengths)
    return _placed(rng, _circle(angles) * radii.clip(0.2, 1.8)[:, None], centre, radius)


def polygon(rng: np.random.Generator, centre: Array, radius: float) -> Array:
    count = int(rng.integers(3, 10))
    angles = (np.arange(count) + rng.uniform(-0.4, 0.4, count)) * 2 * math.pi / count
    return _placed(rng, _circle(angles) * rng.uniform(0.55, 1.2, (count, 1)), centre, radius)


def box(rng: np.random.Generator, centre: Array, radius: float) -> Array:
    """A rectangle with more or less rounded corners."""
    points = _circle(np.linspace(0, 2 * math.pi, 64, endpoint=False))
    return _placed(rng, np.sign(points) * np.abs(points) ** log_uniform(rng, 0.03, 0.7), centre, 0.8 * radius)


def stroke(start: Array, angle: float, length: float, widths: tuple[float, float], curl: float = 0) -> Array:
    """A limb, pole or hair with round ends, which tapers between two half-widths and turns by `curl`."""
    angles = angle + curl * np.linspace(0, 1, 12)
    steps = _circle(angles) * length / 11
    spine = start + np.cumsum(steps, 0) - steps[0]
    side = _circle(angles + math.pi / 2) * np.linspace(*widths, 12)[:, None]
    half_turn = np.linspace(math.pi / 2, -math.pi / 2, 7)
    tip = spine[-1] + widths[1] * _circle(angles[-1] + half_turn)
    root = spine[0] + widths[0] * _circle(angle + math.pi + half_turn)
    return np.concatenate([spine + side, tip, (spine - side)[::-1], root])


def rasterize(polygons: list[Array], holes: list[Array], size: tuple[int, int]) -> tuple[Array, Array] | None:
    """The smooth-edged mask of the polygons and its corner, cut off well outside a frame of `size`."""
    points, beyond = np.concatenate(polygons), min(size) // 4
    low = np.maximum(np.floor(points.min(0)), -beyond).astype(int) - MARGIN
    high = np.minimum(np.ceil(points.max(0)), np.add(size[::-1], beyond)).astype(int) + MARGIN + 1
    if (high - low <= 2 * MARGIN).any():
        return None
    mask = np.zeros((high - low)[::-1], np.uint8)
    for value, outlines in ((255, polygons), (0, holes)):
        for outline in outlines:
            fixed = np.rint((outline - low) * (1 << _SUBPIXEL_BITS)).astype(np.int32)
            cv2.fillPoly(mask, [fixed], value, cv2.LINE_8, _SUBPIXEL_BITS)
    return softened(mask), low


def softened(mask: Array) -> Array:
    """Edges as a lens would give them. More than half cover still means inside, even for a line one pixel wide."""
    taps = np.array([0.14, 0.72, 0.14])
    return cv2.sepFilter2D(mask, -1, taps, taps)
