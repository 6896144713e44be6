"""`python -m caffe_compat.prototxt.moving_objects.maps DATA_SET FOLDER` writes `motion`'s map of each scene."""

from pathlib import Path

import typer

from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.scenes import Scene
from caffe_compat.inference.detector import Detector
from caffe_compat.media.images import write_image
from caffe_compat.threads import in_threads


def main(data_set: Path, folder: Path, split: str = "", weights: Path | None = None) -> None:
    detector = Detector("motion", weights)

    def write(scene: Scene) -> None:
        if not (path := folder / f"{scene.name}.png").exists():
            write_image(path, detector(scene.image, scene.next_image, scene.previous_image))

    list(in_threads(write, read_scenes(data_set, split)))


if __name__ == "__main__":
    typer.run(main)
