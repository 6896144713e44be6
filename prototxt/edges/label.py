"""`python -m caffe_compat.prototxt.edges.label BSDS500 FOLDER PHOTOS...` writes what recipe.sh trains on.

FOLDER gets pictures, the maps that `edges-large` makes of them, and their list. Running it again goes on where it
stopped. Any folders of photos will do.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import typer
from scipy.ndimage import distance_transform_edt
from scipy.special import expit

from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.scene_lists import LIST_NAME
from caffe_compat.data.scenes import Scene
from caffe_compat.data.truth import read_annotated
from caffe_compat.evaluation.truth import truth_from_mask
from caffe_compat.files import visible_files, write_text
from caffe_compat.inference.engine import Engine, open_engine
from caffe_compat.inference.network import calibration
from caffe_compat.media import Array
from caffe_compat.media.images import IMAGE_SUFFIXES, read_image, resize, write_image
from caffe_compat.models import ModelSource
from caffe_compat.prototxt.blocks import imagenet_blob
from caffe_compat.prototxt.edges.drawings import drawing, framed, page

logger = logging.getLogger(__name__)

# The teacher knows pictures of about BSDS500's size.
PIXELS = 321 * 481
DRAWINGS, PAGES = 160, 40
# The deviation of the Gaussian that spreads a known line, as in the teacher's own training.
SPREAD = 1.2

# Gives a picture and its lines, or None to ask the teacher.
Example = Callable[[np.random.Generator], tuple[Array, Array | None]]


def _photo(path: Path, rng: np.random.Generator) -> tuple[Array, None]:
    """One in twenty has a blank border."""
    photo = read_image(path)
    size = np.array(photo.shape[:2])
    picture = resize(photo, *np.clip(size * (PIXELS * rng.uniform(0.6, 1.1) / size.prod()) ** 0.5, 64, 640).astype(int))
    return framed(picture, rng) if rng.random() < 0.05 else picture, None


def _drawn(blank: bool, rng: np.random.Generator) -> tuple[Array, Array]:
    picture, regions = drawing(rng, blank)
    return picture, truth_from_mask(regions).annotators


def _annotated(scene: Scene, rng: np.random.Generator) -> tuple[Array, Array]:
    return read_image(scene.image), read_annotated(scene.objects).annotators


def examples(bsds: Path, split: str, folders: list[Path]) -> Iterator[tuple[str, Example]]:
    for number in range(DRAWINGS):
        yield f"drawing{number}", partial(_drawn, number % 2 == 0)
    for number in range(PAGES):
        yield f"page{number}", lambda rng: (page(rng), None)
    photos = [path for folder in folders for path in visible_files(folder, IMAGE_SUFFIXES, recursive=True)]
    for number, path in enumerate(photos):
        yield f"photo{number}", partial(_photo, path)
    for scene in read_scenes(bsds, split):
        yield f"bsds{scene.name}", partial(_annotated, scene)


def open_teacher() -> Engine:
    source = ModelSource.find("edges-large")
    return open_engine(source, ["logits"], None, "fast", calibration(source))


def write_example(teacher: Engine, folder: Path, name: str, example: Example, seed: int) -> None:
    if (path := folder / "maps" / f"{name}.png").exists():
        return
    picture, lines = example(np.random.default_rng(seed))
    soft = np.zeros(picture.shape[:2])
    if lines is None:
        soft = expit(teacher({"data": imagenet_blob(picture)[None]})["logits"][0, 0])
    elif lines.any():
        soft = np.mean([np.exp(-np.square(distance_transform_edt(~each) / SPREAD) / 2) for each in lines], 0)
    write_image(folder / f"{name}.bmp", picture)  # decoding PNG would hold up a GPU
    write_image(path, np.rint(soft * 255).astype(np.uint8))


def main(bsds: Path, folder: Path, photos: list[Path], split: str = "train+val") -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    teacher, names = open_teacher(), []
    for number, (name, example) in enumerate(examples(bsds, split, photos)):
        names.append(f"{name}.bmp\n")
        write_example(teacher, folder, name, example, number)
        if number % 200 == 0:
            logger.info("%d pictures are labelled", number)
    annotated = [name for name in names if name.startswith("bsds")]
    for file, listed in ((LIST_NAME, names), ("annotated.txt", annotated), ("blanks.txt", names[:DRAWINGS:2])):
        write_text(folder / file, "image\n" + "".join(listed))


if __name__ == "__main__":
    typer.run(main)
