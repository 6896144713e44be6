"""Scenes from a list file, for YouTube Motion Boundaries and users' own data."""

import logging
import os
import re
from collections import defaultdict
from pathlib import Path

from caffe_compat.data.lists import ListLine, read_list
from caffe_compat.data.scenes import Annotation, Scene
from caffe_compat.data.truth import annotations_of
from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.evaluation.reading import is_flow, picture_kind

logger = logging.getLogger(__name__)

LIST_NAME = "scenes.txt"
_SINGLE_COLUMNS = ("image", "next_image", "previous_image", "flow", "classes")
COLUMNS = (*_SINGLE_COLUMNS, "boundaries", "motion_boundaries", "object_boundaries", "mask", "regions")
_LABEL = "label "  # with a number, a column that has no name, and so may hold lines, masks or classes
_FILE_NAME = re.compile(r"\.[A-Za-z]\w{1,3}$")
_Roots = tuple[Path | None, Path | None]


def read_scene_list(path: Path) -> list[Scene]:
    """A first line may name the columns. Without one, see `_default_columns`. A dash or an empty cell is no file."""
    lines = read_list(path)
    roots = _biped_roots(lines[0])
    columns = _named_columns(lines.pop(0), lines) if "." not in lines[0].text else _default_columns(lines[0], roots)
    rows = [_files(line, columns, roots) for line in lines]
    if not rows:
        raise CaffeCompatError(f"{path}: the list names its columns but no files")
    labels: dict[Path, Annotation] = {}
    for column in (column for column in columns if column.startswith(_LABEL)):
        labels |= annotations_of([path for row in rows for path in row[column]])
    for column in dict.fromkeys(column for column in columns if column in COLUMNS and column.endswith("boundaries")):
        if picture_kind([file for row in rows for file in row[column]]) == "masks":
            logger.warning("%s: column %s seems to hold filled regions; call it mask for their outlines", path, column)
    names = _names([row["image"][0] for row in rows])
    return [_scene(name, row, labels) for name, row in zip(names, rows, strict=True)]


def _biped_roots(line: ListLine) -> _Roots:
    """Where pictures and labels lie. BIPED's test_rgb.lst names them below imgs/test and edge_maps/test."""
    split = line.path.stem.partition("_")[0]
    images, labels = (line.path.parent / folder / split for folder in ("imgs", "edge_maps"))
    return (images, labels) if labels.is_dir() and (images / line.fields()[0]).is_file() else (None, None)


def _named_columns(line: ListLine, rows: list[ListLine]) -> list[str]:
    """A column of another name is passed over if it holds notes, and refused if it may hold files."""
    text = re.sub(r"\b(next|previous|motion|object)[ -](?=image|boundaries)", r"\1_", line.text.lower())
    columns = re.findall(r'[^\s,;"]+', text)
    for place, column in enumerate(columns):
        if column not in COLUMNS and not ("image" in columns and _holds_notes(rows, place, len(columns))):
            hint = suggest(column, COLUMNS) or f" The columns are {listing(COLUMNS, len(COLUMNS))}."
            raise CaffeCompatError(f"{line.where}: unknown column {column!r}.{hint}")
        if column in _SINGLE_COLUMNS and columns.count(column) > 1:
            raise CaffeCompatError(f"{line.where}: there can be only one column {column!r}")
    return columns


def _holds_notes(rows: list[ListLine], place: int, count: int) -> bool:
    return bool(rows) and not any(_FILE_NAME.search(_fields(row, count)[place]) for row in rows)


def _fields(line: ListLine, count: int) -> list[str]:
    cells = line.cells()
    return [cell or "-" for cell in cells] if len(cells) == count else line.fields(count)


def _default_columns(line: ListLine, roots: _Roots) -> list[str]:
    """`image label`, or `image next_image label...`; a flow file in any later place is the flow."""
    later = line.fields()[1:]
    flows = [field != "-" and is_flow(line.file(field, roots[1])) for field in later]
    others = iter(["next_image"] if len(later) > 1 else [])
    return ["image", *("flow" if flow else next(others, f"{_LABEL}{number}") for number, flow in enumerate(flows))]


def _files(line: ListLine, columns: list[str], roots: _Roots) -> dict[str, list[Path]]:
    row: dict[str, list[Path]] = defaultdict(list)
    for column, field in zip(columns, _fields(line, len(columns)), strict=True):
        if field != "-" and (column in COLUMNS or column.startswith(_LABEL)):
            row[column].append(line.file(field, roots[0] if column == "image" else roots[1]))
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


def _scene(name: str, row: dict[str, list[Path]], labels: dict[Path, Annotation]) -> Scene:
    unnamed = [path for column, paths in row.items() if column.startswith(_LABEL) for path in paths]
    single = {column: next(iter(row[column]), None) for column in _SINGLE_COLUMNS}

    def annotations(drawn: str, numbered: list[Path]) -> tuple[Annotation, ...]:
        lines, masks = map(Annotation, row[drawn] or row["boundaries"]), (Annotation(p, "regions") for p in numbered)
        return (*(labels[path] for path in unnamed), *lines, *masks)

    return Scene(
        name,
        row["image"][0],
        single["next_image"],
        single["previous_image"],
        flow=single["flow"],
        motion=annotations("motion_boundaries", row["mask"]),
        objects=annotations("object_boundaries", row["regions"] or row["mask"]),
        classes=single["classes"] or next(iter(unnamed or row["boundaries"]), None),
    )
