"""`python -m caffe_compat.prototxt.motion.videos SOURCE FOLDER` lays out DAVIS 2016's training videos for the recipes.

SOURCE is DAVIS, or a folder with videos/NAME.mp4 and Annotations/NAME/. FOLDER gets DAVIS's layout, with the splits
`train` and `heldout`. Choices are made on heldout.txt, which lists every eighth frame of the latter. train.txt lists
every fifth of the former.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import typer

from caffe_compat.data.layouts import read_scenes
from caffe_compat.evaluation.reading import read_regions
from caffe_compat.files import visible_files, write_text
from caffe_compat.media import Picture
from caffe_compat.media.images import read_image, resize, write_image
from caffe_compat.media.video import Video
from caffe_compat.threads import in_threads

HELD_OUT = ("bmx-bumps", "car-turn", "hike", "mallard-water")


def _frames(source: Path) -> Iterator[tuple[str, Iterable[Picture], list[Path]]]:
    """Each video's name, frames and masks."""
    if (source / "videos").is_dir():
        for path in visible_files(source / "videos", [".mp4"]):
            masks = visible_files(source / "Annotations" / path.stem, [".png"])
            yield path.stem, (frame.image for frame in Video(path)), masks
        return
    scenes = read_scenes(source, "train")
    for name in dict.fromkeys(scene.image.parent.name for scene in scenes):
        own = [scene for scene in scenes if scene.image.parent.name == name]
        yield name, map(read_image, [scene.image for scene in own]), [scene.motion[0].path for scene in own]


def main(source: Path, folder: Path, height: int = 480) -> None:
    def write(video: tuple[str, Iterable[Picture], list[Path]]) -> str:
        name, frames, masks = video
        for frame, path in zip(frames, masks, strict=True):
            width = round(frame.shape[1] * height / frame.shape[0])
            write_image(folder / "JPEGImages/480p" / name / f"{path.stem}.jpg", resize(frame, height, width))
            mask = cv2.resize(read_regions(path), (width, height), interpolation=cv2.INTER_NEAREST_EXACT) > 0
            write_image(folder / "Annotations/480p" / name / path.name, mask)
        return name

    names = list(in_threads(write, _frames(source)))
    for split, held, step in (("train", False, 5), ("heldout", True, 8)):
        listed = "".join(f"{name}\n" for name in names if (name in HELD_OUT) == held)
        write_text(folder / f"ImageSets/480p/{split}.txt", listed)
        scenes = [scene for scene in read_scenes(folder, split) if scene.next_image][::step]
        rows = (f"{scene.image} {scene.next_image} {scene.motion[0].path}\n" for scene in scenes)
        write_text(folder / f"{split}.txt", "image next_image mask\n" + "".join(rows).replace(f"{folder}/", ""))


if __name__ == "__main__":
    typer.run(main)
