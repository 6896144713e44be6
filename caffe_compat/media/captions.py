"""Drawing boxes and their captions on a picture."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from caffe_compat.media import Picture
from caffe_compat.media.pictures import Color, text_font


class Caption(NamedTuple):
    text: str
    color: Color
    # Left, top, right and bottom. Captions without a box are listed in the picture's corner.
    box: Sequence[float] | None = None


def captioned(image: Picture, captions: Sequence[Caption]) -> Picture:
    """A copy with the captions, of which the first lies on top. Sizes follow the picture's."""
    sheet = Image.fromarray(image).copy()
    size = max(10, round(max(sheet.size) / 45))
    font, pen, line, margin = text_font(size), ImageDraw.Draw(sheet), round(1.4 * size), size // 4
    for _, color, box in reversed(captions):
        if box:
            pen.rectangle(tuple(box), outline=color, width=max(2, size // 6))
    for index, (text, color, box) in reversed(list(enumerate(captions))):
        width = font.getlength(text) + 2 * margin
        left, top = (max(0, min(box[0], sheet.width - width)), max(0, box[1] - line)) if box else (0, index * line)
        pen.rectangle((left, top, left + width, top + line), fill=color)
        is_light = np.dot(color, (0.3, 0.59, 0.11)) > 140
        pen.text((left + margin, top + line / 2), text, "black" if is_light else "white", font, anchor="lm")
    return np.array(sheet)
