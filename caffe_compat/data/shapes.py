"""Labels that are shapes and not pictures, as annotation tools save them, and drawing them as true boundaries."""

import io
from dataclasses import dataclass
from itertools import pairwise
from math import dist

import numpy as np
from PIL import Image, ImageDraw

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.thinning import thin
from caffe_compat.evaluation.truth import Truth, truth_from_mask
from caffe_compat.media import Array
from caffe_compat.media.image_files import decoding_errors_explained

# Regions that are no object. Objects count up from 1.
BACKGROUND, UNKNOWN = 0, -1
Point = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Polygon:
    points: tuple[Point, ...]

    def paint(self, canvas: Image.Image, region: int) -> None:
        ImageDraw.Draw(canvas).polygon(self.points, fill=region, outline=region)


@dataclass(frozen=True, slots=True)
class Circle:
    centre: Point
    on_rim: Point

    def paint(self, canvas: Image.Image, region: int) -> None:
        (x, y), radius = self.centre, dist(self.centre, self.on_rim)
        ImageDraw.Draw(canvas).ellipse((x - radius, y - radius, x + radius, y + radius), fill=region, outline=region)


@dataclass(frozen=True, slots=True)
class Patch:
    """A small mask, as the content of a picture file, with the place of its top left corner."""

    content: bytes
    corner: Point

    def paint(self, canvas: Image.Image, region: int) -> None:
        with decoding_errors_explained("a shape's mask"), Image.open(io.BytesIO(self.content)) as mask:
            marked = Image.fromarray(np.asarray(mask.convert("L")) > 0)
        ImageDraw.Draw(canvas).bitmap((int(self.corner[0]), int(self.corner[1])), marked, fill=region)


@dataclass(frozen=True, slots=True)
class Runs:
    """A mask as lengths that alternate between outside and inside, down each column in turn."""

    lengths: tuple[int, ...]

    def paint(self, canvas: Image.Image, region: int) -> None:
        if min(self.lengths, default=0) < 0 or sum(self.lengths) != canvas.width * canvas.height:
            raise CaffeCompatError(f"a run-length mask does not fill its picture of {canvas.width}x{canvas.height}")
        inside = np.repeat(np.arange(len(self.lengths)) % 2 == 1, self.lengths).reshape(canvas.size).T
        ImageDraw.Draw(canvas).bitmap((0, 0), Image.fromarray(inside), fill=region)


Area = Polygon | Circle | Patch | Runs


@dataclass(frozen=True, slots=True)
class Shapes:
    """One picture's labels. `areas` pairs each with its region's number, and later ones cover earlier ones."""

    size: tuple[int, int]
    """Height and width."""
    areas: tuple[tuple[int, Area], ...] = ()
    lines: tuple[tuple[Point, ...], ...] = ()

    def regions(self) -> Array:
        canvas = Image.new("I", self.size[::-1])
        for region, area in self.areas:
            area.paint(canvas, region)
        return np.asarray(canvas)

    def truth(self) -> Truth:
        """The regions' outlines, and the open lines."""
        outlines = truth_from_mask(self.regions(), [UNKNOWN])
        if not self.lines:
            return outlines
        canvas = Image.fromarray(outlines.annotators[0])
        for segment in (segment for line in self.lines for segment in pairwise(line)):
            ImageDraw.Draw(canvas).line(segment, fill=1)
        return Truth(thin(np.asarray(canvas).astype(np.uint8) > 0)[None], outlines.known)
