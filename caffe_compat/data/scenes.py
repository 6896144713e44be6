"""A scene: the files of one frame, its successor and whatever truth a data set has for it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from caffe_compat.data.shapes import Shapes


@dataclass(frozen=True, slots=True)
class Annotation:
    """A file that either draws boundaries or numbers the regions between them."""

    path: Path
    kind: Literal["boundaries", "regions"] = "boundaries"
    shapes: Shapes | None = None
    """What a LabelMe or COCO file holds for this scene."""


@dataclass(frozen=True, slots=True)
class Scene:
    name: str
    """Unique in its data set, such as clean/alley_1/frame_0002. Folders of flow or maps are laid out by it."""
    image: Path
    next_image: Path | None = None
    previous_image: Path | None = None
    flow: Path | None = None
    motion: tuple[Annotation, ...] = ()
    objects: tuple[Annotation, ...] = ()
    classes: Path | None = None
