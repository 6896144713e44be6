"""Flat shapes and blank pictures. Photos have no flat areas, so alone they leave open what a model does there."""

from pathlib import Path

import cv2
import numpy as np

from caffe_compat.data.scene_lists import LIST_NAME
from caffe_compat.files import write_text
from caffe_compat.media import Array
from caffe_compat.media.images import write_image

SIDE = 640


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


def write_drawings(folder: Path, count: int = 200) -> None:
    """Every second one is blank."""
    rng, lines = np.random.default_rng(0), ["image regions"]
    for number in range(count):
        regions = _regions(rng, number % 2 * int(rng.integers(2, 12)))
        # Past both ends of the range, so that pure black and white are common.
        colours = rng.integers(-40, 296, (256, rng.choice([1, 3]))).clip(0, 255).astype(np.uint8)
        write_image(folder / f"{number}.png", np.broadcast_to(colours[regions], (SIDE, SIDE, 3)).copy())
        write_image(folder / f"{number}_regions.png", regions)
        lines.append(f"{number}.png {number}_regions.png")
    write_text(folder / LIST_NAME, "\n".join(lines) + "\n")
