"""Labelled pictures at the size at which the network learns them, and the choice of those that are held out."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import numpy as np

from caffe_compat.data.labels import spread_lines
from caffe_compat.data.samples import spread
from caffe_compat.data.scene_lists import LIST_NAME
from caffe_compat.data.scenes import Scene
from caffe_compat.data.truth import read_annotated
from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.drawings import PictureKind
from caffe_compat.evaluation.reading import require_size
from caffe_compat.evaluation.thinning import thin
from caffe_compat.evaluation.truth import Truth
from caffe_compat.files import write_text
from caffe_compat.inference.network import network_size
from caffe_compat.media import Array, Picture
from caffe_compat.media.images import image_size, read_image, resize, to_bytes, write_image
from caffe_compat.schema.messages import Message
from caffe_compat.training.progress import with_progress

logger = logging.getLogger(__name__)

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 12
MOST_PICTURES = 1000
# Pictures whose shorter side is over the first number are learned at the second.
LARGE, REDUCED = 720, 480
_FEWEST_FOLDERS = 5
_SPREAD = 1.5  # pixels: no one draws a line exactly


@dataclass(frozen=True)
class Example:
    picture: Picture
    truth: Truth


@dataclass(frozen=True)
class ExampleReader:
    """`info` is the network's ModelInfo. `kind` and `ignore` are those of `read_truth`."""

    info: Message
    resolution: int | None
    kind: PictureKind | None
    ignore: Sequence[int]

    def __call__(self, scene: Scene) -> Example:
        """With thin lines, however thickly they were drawn."""
        picture, truth = read_image(scene.image), read_annotated(scene.objects, self.kind, self.ignore)
        require_size(truth.annotators[0], scene.objects[0].path, picture, scene.image)
        size = network_size(picture, self.info, self.resolution)

        def covered(marks: Array) -> Array:
            return resize(marks.astype(np.float32), *size) > 0

        lines = np.stack([thin(covered(each)) for each in truth.annotators])
        known = None if truth.known is None else ~covered(~truth.known)
        votes = None if truth.votes is None else lines * np.stack([_strongest(each, size) for each in truth.votes])
        return Example(resize(picture, *size), Truth(lines, known, votes))


def _strongest(votes: Array, size: tuple[int, int]) -> Array:
    reach = 2 * int(np.ceil(len(votes) / size[0])) + 1
    return resize(cv2.dilate(votes, np.ones((reach, reach), np.uint8)), *size)


def default_resolution(scenes: Sequence[Scene]) -> int | None:
    """In a large photo, a crop would show too little for a network to learn what an object is."""
    sides = [min(image_size(scenes[index].image)) for index in spread(len(scenes), 50)]
    return REDUCED if median(sides) > LARGE else None


def split(scenes: Sequence[Scene]) -> tuple[list[Scene], list[Scene]]:
    """The scenes to learn from, and those held out. Subfolders, such as videos, stay whole if there are enough."""
    if len(scenes) < 2:
        raise CaffeCompatError(f"{scenes[0].image} is the only labelled picture, but one must be held out; add more")
    groups: dict[object, list[Scene]] = {}
    by_folder = len({scene.image.parent for scene in scenes}) >= _FEWEST_FOLDERS
    for scene in scenes:
        groups.setdefault(scene.image.parent if by_folder else scene.image, []).append(scene)
    count = min(max(round(HELD_OUT_SHARE * len(groups)), 1), MOST_HELD_OUT)
    held = [groups.pop(key) for key in [list(groups)[-1 - index] for index in spread(len(groups), count)]]
    evenly = ([group[index] for index in spread(len(group), -(-MOST_HELD_OUT // count))] for group in held)
    scored = [scene for row in zip_longest(*evenly) for scene in row if scene][:MOST_HELD_OUT]
    return [scene for group in groups.values() for scene in group], sorted(scored, key=lambda scene: scene.name)


def write_training_set(
    folder: Path, scenes: Sequence[Scene], read: ExampleReader, deadline: float
) -> tuple[dict[str, Any], list[tuple[int, ...]]]:
    """Write pictures and soft labels, until time.monotonic() passes `deadline`.

    Gives the settings of a SceneData layer that reads them, and the pictures' sizes.
    """
    chosen = np.random.default_rng(0).permutation(len(scenes))[:MOST_PICTURES]
    sizes, any_boundary = [], False
    for number, index in enumerate(with_progress(chosen, len(chosen), "Reading the pictures")):
        example = read(scenes[index])
        label = (
            np.mean([spread_lines(to_bytes(each.astype(np.float32)), _SPREAD) for each in example.truth.strengths], 0)
            / 255
        )
        if example.truth.known is not None:
            label[~example.truth.known] = np.nan
        write_image(folder / f"{number}.bmp", example.picture)
        write_image(folder / f"{number}.npy", label.astype(np.float16))
        sizes.append(label.shape)
        any_boundary |= bool((label > 0).any())
        if any_boundary and time.monotonic() > deadline:
            break
    if not any_boundary:
        raise CaffeCompatError(f"{scenes[0].objects[0].path} and the other labels mark no boundary to learn")
    if len(sizes) < len(scenes):
        cure = "`train` takes any number" if len(sizes) == MOST_PICTURES else "more minutes would take more"
        logger.warning("learning from only %d of the %d pictures; %s", len(sizes), len(scenes), cure)
    write_text(folder / LIST_NAME, "image\n" + "".join(f"{number}.bmp\n" for number in range(len(sizes))))
    return {"source": str(folder), "map_folder": str(folder), "label": ["MAPS"]}, sizes
