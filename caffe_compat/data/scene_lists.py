"""Scenes from a list file, for YouTube Motion Boundaries and users' own data."""

import os
import re
from collections import defaultdict
from pathlib import Path

from caffe_compat.data.lists import ListLine, read_list
from caffe_compat.data.scenes import Annotation, Scene
from caffe_compat.errors import CaffeCompatError, listing, suggest

LIST_NAME = "scenes.txt"
_SINGLE_COLUMNS = ("image", "next_image", "previous_image", "flow", "classes")
COLUMNS = (*_SINGLE_COLUMNS, "boundaries", "motion_boundaries", "object_boundaries", "mask", "regions")


def read_scene_list(path: Path) -> list[Scene]:
    """A first line may name the columns. Without one, see `_default_columns`. A dash stands for no file."""
    lines = read_list(path)
    columns = _named_columns(lines.pop(0)) if "." not in lines[0].text else _default_columns(lines[0])
    rows = [_files(line, columns) for line in lines]
    if not rows:
        raise CaffeCompatError(f"{path}: the list names its columns but no files")
    return [_scene(name, row) for name, row in zip(_names([row["image"][0] for row in rows]), rows, strict=True)]


def _named_columns(line: ListLine) -> list[str]:
    columns = re.findall(r'[^\s,;"]+', line.text.lower())
    for column in columns:
        if column not in COLUMNS:
            hint = suggest(column, COLUMNS) or f" The columns are {listing(COLUMNS, len(COLUMNS))}."
            raise CaffeCompatError(f"{line.where}: unknown column {column!r}.{hint}")
        if column in _SINGLE_COLUMNS and columns.count(column) > 1:
            raise CaffeCompatError(f"{line.where}: there can be only one column {column!r}")
    return columns


def _default_columns(line: ListLine) -> list[str]:
    """`image label`, or `image next_image label...`; a .flo or .pfm file in any later place is the flow."""
    is_flow = [Path(field).suffix.lower() in (".flo", ".pfm") for field in line.fields()]
    pictures = iter(["image", "next_image"] if len(is_flow) > 2 else ["image"])
    return ["flow" if flow else next(pictures, "boundaries") for flow in is_flow]


def _files(line: ListLine, columns: list[str]) -> dict[str, list[Path]]:
    row: dict[str, list[Path]] = defaultdict(list)
    for column, field in zip(columns, line.fields(len(columns)), strict=True):
        if field != "-":
            row[column].append(line.file(field))
    if not row["image"]:
        raise CaffeCompatError(f"{line.where}: this scene has no image")
    return row


def _names(images: list[Path]) -> list[str]:
    """Each image's path below the folder that they all share, without its suffix and made unique."""
    images = [Path(os.path.normpath(image.absolute())) for image in images]
    shared = os.path.commonpath({image.parent for image in images})
    names: dict[str, None] = {}
    for number, image in enumerate(images, 1):
        name = image.relative_to(shared).with_suffix("").as_posix()
        names[f"{name}~{number}" if name in names else name] = None
    return list(names)


def _scene(name: str, row: dict[str, list[Path]]) -> Scene:
    single = {column: next(iter(row[column]), None) for column in _SINGLE_COLUMNS}

    def annotations(drawn: str, numbered: list[Path]) -> tuple[Annotation, ...]:
        return (*map(Annotation, row[drawn] or row["boundaries"]), *(Annotation(path, "regions") for path in numbered))

    return Scene(
        name,
        row["image"][0],
        single["next_image"],
        single["previous_image"],
        flow=single["flow"],
        motion=annotations("motion_boundaries", row["mask"]),
        objects=annotations("object_boundaries", row["regions"] or row["mask"]),
        classes=single["classes"] or next(iter(row["boundaries"]), None),
    )
