"""What photos lack: flat shapes, blank areas and pages of text."""

import string

import cv2
import numpy as np
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

from caffe_compat.media import Array

SIDE, PAGE_SIDE = 640, 384
_FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSerif", "STIXGeneral")


def _colours(rng: np.random.Generator, count: int) -> Array:
    """From past both ends of the range, so that pure black and white are common. Half of the time they are grey."""
    return (
        np.broadcast_to(rng.integers(-40, 296, (count, rng.choice([1, 3]))), (count, 3)).clip(0, 255).astype(np.uint8)
    )


def _regions(rng: np.random.Generator, shapes: int) -> Array:
    regions = np.zeros((SIDE, SIDE), np.uint8)
    for number in range(1, shapes + 1):
        centre, radii = rng.integers(SIDE, size=2), rng.integers(15, SIDE // 4, size=2)
        match rng.integers(3):
            case 0:
                cv2.rectangle(regions, (centre - radii).tolist(), (centre + radii).tolist(), number, cv2.FILLED)
            case 1:
                cv2.ellipse(regions, centre.tolist(), radii.tolist(), rng.uniform(0, 180), 0, 360, number, cv2.FILLED)
            case _:
                corners = centre + radii * rng.uniform(-1.5, 1.5, (3, 2))
                cv2.fillPoly(regions, [corners.astype(np.int32)], number)
    return regions


def drawing(rng: np.random.Generator, blank: bool) -> tuple[Array, Array]:
    """A picture of flat shapes, and their numbered regions."""
    regions = _regions(rng, 0 if blank else int(rng.integers(2, 12)))
    return _colours(rng, 256)[regions], regions


def page(rng: np.random.Generator) -> Array:
    """Lines of made-up words in several sizes."""
    paper, ink = _colours(rng, 2) if rng.random() < 0.3 else np.array([[255] * 3, [0] * 3])
    sheet, top = Image.new("RGB", (PAGE_SIDE, PAGE_SIDE), tuple(paper)), int(rng.integers(40))
    while top < PAGE_SIDE:
        size = int(np.exp(rng.uniform(np.log(12), np.log(90))))
        font = ImageFont.truetype(f"{get_data_path()}/fonts/ttf/{rng.choice(_FONTS)}.ttf", size)
        for _ in range(rng.integers(1, 2 + 60 // size)):
            words = "".join(rng.choice(list(string.ascii_lowercase * 3 + string.ascii_uppercase + " " * 20), 60))
            ImageDraw.Draw(sheet).text((20, top), words[: rng.integers(4, 60)], tuple(ink), font)
            top += size * 5 // 4
        top += int(rng.integers(40))
    return np.array(sheet)


def framed(picture: Array, rng: np.random.Generator) -> Array:
    """With a blank border, as a letterboxed frame or a product shot has."""
    top, bottom, left, right = rng.integers(60, size=4).tolist()
    colour = _colours(rng, 1)[0].tolist()
    return cv2.copyMakeBorder(picture, top, bottom, left, right, cv2.BORDER_CONSTANT, value=colour)
