"""Where scenes get their looks: photographs, their outlined regions where known, and made-up patterns."""

import logging
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from caffe_compat.data.augment import log_uniform
from caffe_compat.data.layouts import find_splits, read_scenes
from caffe_compat.data.scene_lists import LIST_NAME
from caffe_compat.data.scenes import Scene
from caffe_compat.data.synthetic.motion import about
from caffe_compat.data.truth import read_regions
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import visible_files
from caffe_compat.media import Array
from caffe_compat.media.image_files import UNREADABLE_SUFFIXES
from caffe_compat.media.images import IMAGE_SUFFIXES, image_size, read_image

_LONGEST_SIDE = 1024


def find_photos(source: Path) -> list[Scene]:
    """The training pictures of a data set or a list file, or else every picture below a folder."""
    if not source.is_dir() or (source / LIST_NAME).exists() or find_splits(source) is not None:
        return read_scenes(source)
    pictures = visible_files(source, {*IMAGE_SUFFIXES, *UNREADABLE_SUFFIXES}, recursive=True)
    if not (paths := list(filter(_opens, pictures))):
        raise CaffeCompatError(f"{source}: there are no readable pictures in this folder")
    return [Scene(path.relative_to(source).with_suffix("").as_posix(), path) for path in paths]


def _opens(path: Path) -> bool:
    try:
        image_size(path)
    except CaffeCompatError as error:
        logging.getLogger(__name__).warning("left out %s", error)
        return False
    return True


@lru_cache(maxsize=64)
def picture_of(photo: Scene) -> Array:
    picture: Array = read_image(photo.image)
    if (shrink := _LONGEST_SIDE / max(picture.shape)) < 1:
        size = [max(1, round(side * shrink)) for side in picture.shape[1::-1]]
        picture = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
    return picture


@lru_cache(maxsize=512)
def regions_of(photo: Scene) -> tuple[Array, ...]:
    """Each annotator's numbered regions, at the size of `picture_of`."""
    size = picture_of(photo).shape[1::-1]
    numbered = (regions for annotation in photo.objects for regions in read_regions(annotation))
    return tuple(cv2.resize(each.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT) for each in numbered)


def clouds(rng: np.random.Generator, size: Sequence[int], grain: float) -> Array:
    """Smooth float32 noise of deviation about 1, with features about `grain` pixels wide."""
    coarse = rng.standard_normal((int(size[0] / grain) + 2, int(size[1] / grain) + 2), np.float32)
    return cv2.resize(coarse, (size[1], size[0]), interpolation=cv2.INTER_CUBIC)[..., None]


def pattern(rng: np.random.Generator) -> Array:
    """A stand-in for a photograph: overlapping patches of every size under fractal noise."""
    side = 256
    base, variety = rng.uniform(30, 220, 1) + rng.normal(0, 25, 3), log_uniform(rng, 8, 70)
    picture = np.empty((side, side, 3), np.uint8)
    picture[:] = base.clip(0, 255)
    count = int(log_uniform(rng, 3, 150))
    colors = base + rng.normal(0, variety, (count, 1)) + rng.normal(0, variety / 2, (count, 3))
    for radius, color in zip(np.geomspace(90, 3, count), colors.tolist(), strict=True):
        corners = rng.uniform(0, side, 2) + rng.normal(0, radius, (4, 2))
        cv2.fillPoly(picture, [corners.astype(np.int32)], color)
    slope = rng.uniform(0, 0.5)
    noise = sum(clouds(rng, (side, side), grain) * grain**slope for grain in (2, 5, 14, 40))
    return np.asarray((picture + noise * log_uniform(rng, 1, 7)).clip(0, 255), np.uint8)


def view(rng: np.random.Generator, source: Sequence[int], size: Sequence[int], zoom: float, turn: float = 0) -> Array:
    """The 2x3 matrix that shows a random part of a picture of the shape `source`, perhaps mirrored, in `size`."""
    extent, window = np.array(source[1::-1]), np.array(size[1::-1])
    centre = extent / 2 + rng.uniform(-0.5, 0.5, 2) * np.maximum(extent - window / zoom, 0)
    return about(centre, window / 2 - centre, turn, (zoom * rng.choice((-1, 1)), zoom))[:2]


def warped(picture: Array, matrix: Array, size: Sequence[int], interpolation: int = cv2.INTER_LINEAR) -> Array:
    return cv2.warpAffine(picture, matrix, (size[1], size[0]), None, interpolation, cv2.BORDER_REFLECT_101)


def texture(rng: np.random.Generator, picture: Array, size: Sequence[int]) -> Array:
    """A random part of a picture at any angle, from finely detailed to enlarged and smooth."""
    matrix = view(rng, picture.shape, size, log_uniform(rng, 0.8, 4), rng.uniform(0, 2 * math.pi))
    return warped(picture, matrix, size)
