"""Visualisation: colour-coded flow, overlays, coloured label maps and their legend."""

import colorsys
from collections.abc import Mapping, Sequence
from itertools import pairwise

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from caffe_compat.media import Array, Flow, Map, Picture
from caffe_compat.media.flow import flow_length
from caffe_compat.media.images import to_bytes

Color = tuple[int, int, int]

OVERLAY_COLOR: Color = (0, 255, 32)  # photos seldom hold so pure a green


def _color_wheel() -> Array:
    """The 55 hues of Baker et al. (2011), from red round to red, with more steps where the eye sees more."""
    corners = np.array([(1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1), (1, 0, 0)])
    arcs = zip(pairwise(corners), (15, 6, 4, 11, 13, 6), strict=True)
    hues = [
        255 * start + (end - start) * (255 * step // steps) for (start, end), steps in arcs for step in range(steps)
    ]
    return np.array([*hues, hues[0]], np.float32).T


_WHEEL = _color_wheel()


def flow_to_color(flow: Flow, largest: float | None = None) -> Picture:
    """The Middlebury coding: hue is direction, white is rest, and black is unknown.

    Colours are fullest at a length of `largest` pixels, by default the longest vector. Longer ones are dimmed.
    """
    length = flow_length(flow)
    unknown = ~np.isfinite(length)
    if unknown.any():
        flow, length = np.where(unknown[..., None], np.float32(0), flow), np.where(unknown, np.float32(0), length)
    length /= np.float32(largest or length.max() or 1)
    place = (np.arctan2(-flow[..., 1], -flow[..., 0]) / np.float32(np.pi) + 1) * np.float32(27)
    below = place.astype(np.intp)
    place -= below
    too_long = length > 1
    planes = []
    for hues in _WHEEL:
        hue = hues[below] + place * np.diff(hues)[below]
        planes.append(np.where(too_long, np.float32(0.75) * hue, 255 - length * (255 - hue)).astype(np.uint8))
    picture = np.asarray(cv2.merge(planes), np.uint8)
    picture[unknown] = 0
    return picture


def overlay_map(image: Picture, strength: Map, color: Color = OVERLAY_COLOR) -> Picture:
    """The picture with `color` painted over it, as opaque at each pixel as `strength`, in [0, 1], says."""
    opacity = cv2.cvtColor(to_bytes(strength), cv2.COLOR_GRAY2RGB)
    paint = cv2.merge([np.full(strength.shape, level, np.uint8) for level in color])
    kept = cv2.multiply(image, cv2.bitwise_not(opacity), scale=1 / 255)
    return np.asarray(cv2.add(kept, cv2.multiply(paint, opacity, scale=1 / 255)), np.uint8)


def blend(image: Picture, colors: Picture, opacity: float = 0.5) -> Picture:
    return np.asarray(cv2.addWeighted(image, 1 - opacity, colors, opacity, 0), np.uint8)


def beside(image: Picture, result: Picture) -> Picture:
    """A frame with its result, which may be grey, to its right."""
    return np.hstack([image, np.broadcast_to(np.atleast_3d(result), image.shape)])


def palette(count: int, chosen: Mapping[int, Color] | None = None) -> Picture:
    """(count, 3) colours for classes: those `chosen`, and else `class_color`'s."""
    return np.array([(chosen or {}).get(index) or class_color(index) for index in range(count)], np.uint8)


def class_color(index: int) -> Color:
    """Hues are a golden angle apart, so that neighbours differ."""
    shade = ((0.85, 0.95), (0.5, 1.0), (0.95, 0.6))[index % 3]
    red, green, blue = (round(255 * each) for each in colorsys.hsv_to_rgb((0.6 + 0.381966 * index) % 1, *shade))
    return red, green, blue


def text_font(size: int) -> ImageFont.FreeTypeFont:
    from matplotlib import get_data_path

    return ImageFont.truetype(f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf", size)  # Pillow's own has little but ASCII


def legend(names: Sequence[str], colors: Picture) -> Picture:
    """A swatch and a name for each class, in columns of up to 32."""
    line, rows = 24, min(len(names), 32)
    font = text_font(14)
    texts = [" ".join(f"{index} {name}".split()) for index, name in enumerate(names)]
    column = 2 * line + int(max(map(font.getlength, texts)))
    sheet = Image.new("RGB", (column * -(-len(names) // rows), line * rows + 8), "white")
    pen = ImageDraw.Draw(sheet)
    for index, text in enumerate(texts):
        left, top = 8 + column * (index // rows), 6 + line * (index % rows)
        pen.rectangle((left, top, left + 18, top + 18), fill=tuple(colors[index].tolist()), outline="black")
        pen.text((left + line + 2, top), text, "black", font)
    return np.array(sheet)
