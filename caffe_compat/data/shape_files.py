"""LabelMe and COCO files."""

import base64
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from caffe_compat.data.shapes import BACKGROUND, UNKNOWN, Area, Circle, Patch, Point, Polygon, Runs, Shapes
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import read_bytes

MAX_FILE_BYTES = 1 << 30
_SPECIAL_LABELS = {"__ignore__": UNKNOWN, "_background_": BACKGROUND}
_FARTHEST = 1e6  # pixels

Document = dict[str, Any]


def read_document(path: Path) -> Document:
    """A JSON file in any Unicode encoding. One that is no object counts as empty."""
    content = read_bytes(path, MAX_FILE_BYTES)
    # Old LabelMe on Windows wrote labels in the system's encoding.
    text = content.decode(json.detect_encoding(content), "surrogateescape")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CaffeCompatError(f"{path}: not valid JSON: {error}") from error
    return document if isinstance(document, dict) else {}


def is_labelme(document: Document) -> bool:
    return "shapes" in document


def is_coco(document: Document) -> bool:
    return "images" in document and "annotations" in document


def labelme_shapes(path: Path, document: Document, picture_size: tuple[int, int]) -> Shapes:
    """Shapes of one label and group are one object. `picture_size` serves for old files, which state none."""
    objects: dict[tuple[object, ...], list[Area]] = defaultdict(list)
    lines = []
    with _malformed(path, "LabelMe"):
        for number, shape in enumerate(document["shapes"]):
            kind, points = shape.get("shape_type") or "polygon", _points(shape["points"])
            if kind in ("line", "linestrip") or (kind == "polygon" and len(points) == 2):
                lines.append(points)
            elif kind not in ("point", "points") and len(points) > 1:
                group = shape.get("group_id")
                objects[shape.get("label"), group, number if group is None else None].append(_area(kind, points, shape))
        areas = [
            (_SPECIAL_LABELS.get(str(key[0]), region), area)
            for region, (key, parts) in enumerate(objects.items(), 1)
            for area in parts
        ]
        stated = document.get("imageHeight"), document.get("imageWidth")
        return Shapes(_size(*stated) if all(stated) else picture_size, tuple(areas), tuple(lines))


def coco_shapes(path: Path, document: Document) -> dict[str, Shapes]:
    """By `file_name`. Crowds, and objects that have only a box, lie below the rest as unknown."""
    with _malformed(path, "COCO"):
        if document["annotations"] and not any(each.get("segmentation") for each in document["annotations"]):
            raise CaffeCompatError(f"{path}: no annotation has a segmentation, and boxes alone give no boundaries")
        names = {each["id"]: each.get("name") for each in document.get("categories") or ()}
        areas: dict[object, list[tuple[int, Area]]] = defaultdict(list)
        for number, each in enumerate(document["annotations"], 1):
            if each.get("iscrowd") or not each.get("segmentation"):
                areas[str(each["image_id"])][:0] = [(UNKNOWN, area) for area in _coco_areas(each)]
            else:
                region = _SPECIAL_LABELS.get(str(names.get(each.get("category_id"))), number)
                areas[str(each["image_id"])] += [(region, area) for area in _coco_areas(each)]
        return {
            str(each["file_name"]): Shapes(_size(each["height"], each["width"]), tuple(areas[str(each["id"])]))
            for each in document["images"]
        }


@contextmanager
def _malformed(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise CaffeCompatError(f"{path}: an entry of this {kind} file lacks {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise CaffeCompatError(f"{path}: not a sound {kind} file: {error}") from error


def _size(height: Any, width: Any) -> tuple[int, int]:
    return int(height), int(width)


def _points(numbers: Any) -> tuple[Point, ...]:
    points = np.asarray(numbers, float).reshape(-1, 2)
    if not (np.abs(points) < _FARTHEST).all():
        raise ValueError("a point is no number, or lies far outside any picture")
    return tuple((x, y) for x, y in points.tolist())


def _box(corner: Point, opposite: Point) -> Polygon:
    return Polygon((corner, (opposite[0], corner[1]), opposite, (corner[0], opposite[1])))


def _area(kind: str, points: tuple[Point, ...], shape: Document) -> Area:
    match kind:
        case "rectangle" if len(points) == 2:
            return _box(*points)
        case "polygon" | "rectangle" | "oriented_rectangle" | "rotation":
            return Polygon(points)
        case "circle":
            return Circle(*points)
        case "mask":
            return Patch(base64.b64decode(shape["mask"]), points[0])
    raise ValueError(f"the shape type {kind!r} is unknown")


def _coco_areas(annotation: Document) -> list[Area]:
    segmentation = annotation.get("segmentation")
    if not segmentation:
        boxes = [_points(annotation["bbox"])] if annotation.get("bbox") else []
        return [_box((x, y), (x + width, y + height)) for (x, y), (width, height) in boxes]
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        return [Runs(_unpacked(counts) if isinstance(counts, str) else tuple(map(int, counts)))]
    outlines = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return [Polygon(points) for points in map(_points, outlines) if len(points) > 2]


def _unpacked(text: str) -> tuple[int, ...]:
    """COCO's compressed runs: signed numbers at five bits a letter, from the fourth on relative to the last but one."""
    lengths: list[int] = []
    value = shift = 0
    for code in (ord(letter) - 48 for letter in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (code & 16) << (shift - 4)
            lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
            value = shift = 0
    return tuple(lengths)
