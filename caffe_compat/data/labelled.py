"""Scenes from a user's pictures and their labels: drawn lines, masks, LabelMe files or a COCO file."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath

from caffe_compat.data.scenes import Annotation, Scene
from caffe_compat.data.shape_files import Document, coco_shapes, is_coco, is_labelme, labelme_shapes, read_document
from caffe_compat.data.shapes import Shapes
from caffe_compat.data.truth import annotations_of
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.evaluation.pairing import Key, index_files, key_of, picture_names
from caffe_compat.evaluation.reading import PREDICTION_SUFFIXES, require_size
from caffe_compat.files import PathLike, explained, visible_files
from caffe_compat.media.images import IMAGE_SUFFIXES, image_size, read_image

logger = logging.getLogger(__name__)

_PICTURE_FOLDERS = ("images", "image", "pictures", "photos", "imgs", "img", "frames", "jpegimages")
_LABEL_FOLDERS = ("labels", "label", "masks", "mask", "annotations", "edges", "lines", "boundaries", "gt")
_LABEL_ENDING = re.compile(r"[-_. ](masks?|labels?|edges?|lines|gt|seg|segmentation|jpe?g|png|bmp|tiff?)$")

Labelled = dict[Path, list[Annotation]]  # by picture


class MissingPartner(CaffeCompatError):
    """A picture has no label, or a label no picture."""


def find_labelled(place: Path) -> tuple[Path, Path] | None:
    """The pictures and the labels, if `place` is a COCO file or a folder that holds both."""
    if not place.is_dir():
        return (place.parent, place) if place.suffix.lower() == ".json" and is_coco(read_document(place)) else None
    with explained("list", place):
        folders = {entry.name.lower(): entry for entry in place.iterdir() if entry.is_dir()}
    pictures = next((folders[name] for name in _PICTURE_FOLDERS if name in folders), place)
    labels = [folders[name] for name in _LABEL_FOLDERS if name in folders]
    if len(labels) > 1:
        raise CaffeCompatError(f"{place}: the labels could be in {listing(labels)}; name the pictures and the labels")
    if labels:
        return pictures, labels[0]
    return (pictures, place) if any(_shape_documents(place, recursive=False)) else None


def labelled_scenes(pictures: PathLike, labels: PathLike, skip_missing: bool = False) -> list[Scene]:
    """Every picture below a folder, with its labels.

    `labels` is a COCO file, or a folder of LabelMe files or of pictures with the pictures' names. A file without its
    partner is an error unless `skip_missing`. A COCO file may cover only some of the pictures.
    """
    pictures, labels = Path(pictures), Path(labels)
    for place in (place for place in (pictures, labels) if not place.exists()):
        raise CaffeCompatError(f"{place}: no such file or folder")
    if not pictures.is_dir():
        raise CaffeCompatError(f"{pictures}: the pictures must be a folder; give it first, and then the labels")
    images = _files_below(pictures, sorted(IMAGE_SUFFIXES), apart_from=labels)
    if not images:
        raise CaffeCompatError(f"{pictures}: this folder holds no pictures")
    found, strays, is_subset = _pair(images, pictures, labels)
    bare = [image for image in images.values() if image not in found]
    problems = [
        f"{len(files)} {what}: {listing(files, 3)}"
        for files, what in (
            (() if is_subset else bare, f"of the {len(images)} pictures in {pictures} had no label in {labels}"),
            (strays, f"of the labels in {labels} had no picture in {pictures}"),
        )
        if files
    ]
    if not found:
        raise CaffeCompatError(
            f"{labels}: no label has the name of a picture in {pictures}: {listing(strays, 2)} against "
            f"{listing(bare, 2)}; give each label its picture's name"
        )
    if problems and not skip_missing:
        raise MissingPartner("; ".join(problems))
    for problem in problems + [f"{len(bare)} pictures that {labels} does not list"] * bool(is_subset and bare):
        _warn_once(f"left out: {problem}")
    return [_scene(image, pictures, found[image]) for image in images.values() if image in found]


def holds_shapes(labels: Path) -> bool:
    """Whether `labels` is a COCO file, or a folder with one or with LabelMe files."""
    return any(_shape_documents(labels))


@cache
def _warn_once(text: str) -> None:
    """The training layer and the test layer read the same folders."""
    logger.warning("%s", text)


def _files_below(folder: Path, suffixes: Sequence[str], apart_from: Path) -> dict[Key, Path]:
    """`apart_from` is left out if it lies within the folder, as pictures/masks does."""
    files = visible_files(folder, suffixes, recursive=True)
    if folder.resolve() in apart_from.resolve().parents:
        inner = folder / apart_from.resolve().relative_to(folder.resolve())
        files = [path for path in files if inner not in path.parents]
    return index_files(files, folder, suffixes)


def _shape_documents(labels: Path, recursive: bool = True) -> Iterator[tuple[Path, Document]]:
    for path in visible_files(labels, [".json"], recursive) if labels.is_dir() else [labels]:
        if path.suffix.lower() == ".json" and (is_labelme(document := read_document(path)) or is_coco(document)):
            document.pop("imageData", None)  # LabelMe's copy of the whole picture
            yield path, document


def _pair(images: dict[Key, Path], pictures: Path, labels: Path) -> tuple[Labelled, list[object], bool]:
    """The labels by picture, those that have none, and whether they may leave pictures out."""
    finder = _PictureFinder(images)
    documents = dict(_shape_documents(labels))
    if not documents and not labels.is_dir():
        raise CaffeCompatError(f"{labels}: the labels must be a folder, or a COCO file with images and annotations")
    coco = [path for path, document in documents.items() if not is_labelme(document)]
    if coco and len(documents) == len(coco):
        if len(coco) > 1:
            raise CaffeCompatError(f"{labels} holds several COCO files; name one of {listing(coco, 3)}")
        for name, shapes in coco_shapes(coco[0], documents[coco[0]]).items():
            if image := finder.claim(name, [key_of(PureWindowsPath(name))]):
                finder.found[image].append(Annotation(coco[0], "regions", shapes))
    elif documents:
        for path, document in ((path, each) for path, each in documents.items() if path not in coco):
            key = key_of(path.relative_to(labels if labels.is_dir() else labels.parent))
            stated = key_of(PureWindowsPath(str(document.get("imagePath"))))
            if image := finder.claim(path, [key, (*key[:-1], *stated[-1:])]):
                size = image_size(image) if document.get("imageHeight") else read_image(image).shape[:2]
                finder.found[image].append(Annotation(path, "regions", labelme_shapes(path, document, size)))
    else:
        _pair_drawn(finder, pictures, labels)
    return finder.found, finder.strays, bool(coco) and len(documents) == 1


def _pair_drawn(finder: _PictureFinder, pictures: Path, labels: Path) -> None:
    if labels.samefile(pictures):
        raise CaffeCompatError(f"{labels}: holds no LabelMe or COCO file; lines and masks need a folder of their own")
    files = _files_below(labels, PREDICTION_SUFFIXES, apart_from=pictures)
    if not files:
        raise CaffeCompatError(f"{labels}: this folder holds no labels: no pictures, and no LabelMe or COCO files")
    annotations = annotations_of(list(files.values()))
    for key, path in files.items():
        plain = (*key[:-1], _LABEL_ENDING.sub("", key[-1]))
        if image := finder.claim(path, [key, plain, *picture_names(plain)]):
            finder.found[image].append(annotations[path])


class _PictureFinder:
    """A label goes with the picture whose path ends like its own, so either folder may be given a level higher."""

    def __init__(self, images: dict[Key, Path]) -> None:
        self.images = images
        self.by_ending: dict[Key, list[Path]] = defaultdict(list)
        for key, path in images.items():
            for start in range(len(key)):
                self.by_ending[key[start:]].append(path)
        self.found: Labelled = defaultdict(list)
        self.strays: list[object] = []
        self._folders: dict[Path, Key] = {}

    def claim(self, label: object, names: Iterable[Key]) -> Path | None:
        """The picture with the first of these names that any has."""
        for name in names:
            endings = (name[start:] for start in range(len(name)))
            if ending := next((each for each in endings if each in self.by_ending), None):
                image, *rivals = [self.images[ending]] if ending in self.images else self.by_ending[ending]
                # Otherwise one video's picture would get the labels of every video's frame of that number.
                if rivals or self._folders.setdefault(image, name[:-1]) != name[:-1]:
                    raise CaffeCompatError(
                        f"{label}: cannot tell whether it goes with {image}; give both folders the same subfolders"
                    )
                return image
        self.strays.append(label)
        return None


def _scene(image: Path, pictures: Path, annotations: list[Annotation]) -> Scene:
    for each in annotations:
        _require_picture_size(image, each.path, each.shapes)
    plain = annotations[0].shapes is None and annotations[0].kind == "regions"
    name = image.relative_to(pictures).with_suffix("").as_posix()
    return Scene(name, image, objects=tuple(annotations), classes=annotations[0].path if plain else None)


def _require_picture_size(image: Path, label: Path, shapes: Shapes | None) -> None:
    """From the headers, in which a picture may lie on its side. The exact check comes when the two are read."""
    if shapes is None:
        if label.suffix.lower() in IMAGE_SUFFIXES and sorted(image_size(label)) != sorted(image_size(image)):
            require_size(read_image(label), label, read_image(image), image)
    elif sorted(shapes.size) != sorted(image_size(image)):
        height, width = read_image(image).shape[:2]
        raise CaffeCompatError(
            f"{label} was drawn on a picture of {shapes.size[1]}x{shapes.size[0]}, but {image} is {width}x{height}; "
            "they must match"
        )
