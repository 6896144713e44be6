"""Predictions and truth as files hold them, and telling what a picture file holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.labels import WHITE
from caffe_compat.evaluation.matlab import read_matlab_truth
from caffe_compat.evaluation.truth import Truth, as_truth, truth_from_flow, truth_from_mask
from caffe_compat.files import PathLike, explained
from caffe_compat.media import Array, size_text
from caffe_compat.media.flow_files import read_flow, read_pfm
from caffe_compat.media.images import IMAGE_SUFFIXES, read_labels, read_map

PictureKind = Literal["lines", "masks"]

# Where two files differ only in their suffix, the earlier suffix is the more exact, and wins.
PREDICTION_SUFFIXES = (".npy", ".png", ".tif", ".tiff", *sorted(IMAGE_SUFFIXES))
TRUTH_SUFFIXES = (".mat", ".flo", ".pfm", *PREDICTION_SUFFIXES)

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_DEEP_COLOUR_PNG = b"\x10\x02"  # bytes 24 and 25 of the file: 16 bits, three channels
_FILES_SAMPLED = 8


def read_prediction(path: PathLike) -> Array:
    """A soft map. Grey levels stay whole numbers: in float32 some would fall on the wrong side of a threshold."""
    soft = read_map(path)
    if Path(path).suffix.lower() == ".npy" or not 0 <= soft.min() <= soft.max() <= 1:
        return soft
    return np.asarray(np.rint(soft * np.float32(65535)), np.uint16)


def read_truth(*paths: PathLike, kind: PictureKind | None = None, ignore: Sequence[int] = ()) -> Truth:
    """One picture's true boundaries, from a .mat file, a flow file, or a picture for each annotator.

    `kind` says whether pictures draw lines or fill regions; by default their content tells. `ignore` lists the void
    labels of masks.
    """
    files = [Path(path) for path in paths]
    kind = kind or picture_kind(files)
    truths = [_read_one(path, kind, ignore) for path in files]
    for path, truth in zip(files, truths, strict=True):
        if truth.annotators.shape[1:] != truths[0].annotators.shape[1:]:
            sizes = size_text(truth.annotators[0]), size_text(truths[0].annotators[0])
            raise CaffeCompatError(f"{path} is {sizes[0]}, but {files[0]} is {sizes[1]}")
    masks = [truth.known for truth in truths if truth.known is not None]
    known = np.logical_and.reduce(masks) if masks else None
    return Truth(np.concatenate([truth.annotators for truth in truths]), known)


def read_regions(path: PathLike) -> Array:
    """A label map. A mask that was saved as JPEG is black and white again."""
    suffix = Path(path).suffix.lower()
    if suffix in JPEG_SUFFIXES:
        return (read_map(path) >= 0.5) * np.int32(WHITE)
    return np.atleast_3d(read_pfm(path))[..., 0] if suffix == ".pfm" else read_labels(path)


def is_picture(path: Path) -> bool:
    """Whether a truth file holds one plain map, and not MATLAB's annotations or flow."""
    return path.suffix.lower() != ".mat" and not _is_flow(path)


def picture_kind(paths: Sequence[Path]) -> PictureKind:
    """Judged on a few files that are not blank. Lines cover little of a picture, and vanish when eroded."""
    marked = inner = pixels = judged = 0
    for path in filter(is_picture, dict.fromkeys([*sample_of(paths), *paths])):
        labels = read_regions(path).astype(np.float32)
        foreground = labels != _background(labels)
        if foreground.any():
            window = np.ones((5, 5), np.uint8)
            inner += int((foreground & (cv2.erode(labels, window) == cv2.dilate(labels, window))).sum())
            marked, pixels, judged = marked + int(foreground.sum()), pixels + labels.size, judged + 1
        if judged == _FILES_SAMPLED:
            break
    return "masks" if inner > marked / 4 or marked > 0.4 * pixels else "lines"


def sample_of(paths: Sequence[Path]) -> Sequence[Path]:
    return paths[:: max(-(-len(paths) // _FILES_SAMPLED), 1)]


def _background(labels: Array) -> float:
    values, counts = np.unique(labels, return_counts=True)
    return float(values[counts.argmax()])


def _is_flow(path: Path) -> bool:
    with explained("read", path), path.open("rb") as file:
        start = file.read(26)
    suffix = path.suffix.lower()
    return suffix == ".flo" or start.startswith(b"PF") or (suffix == ".png" and start[24:] == _DEEP_COLOUR_PNG)


def _read_one(path: Path, kind: PictureKind, ignore: Sequence[int]) -> Truth:
    if path.suffix.lower() == ".mat":
        return read_matlab_truth(path)
    if _is_flow(path):
        return truth_from_flow(_without_invalid(read_flow(path), path))
    values = read_regions(path)
    if kind == "masks":
        return truth_from_mask(values, ignore)
    on_white = np.count_nonzero(values) > values.size / 2
    return as_truth(values != (_background(values) if on_white else 0))


def _without_invalid(flow: Array, path: Path) -> Array:
    """Sintel marks unknown flow in pictures of their own: invalid/SCENE/FRAME.png beside flow/SCENE/FRAME.flo."""
    scene = path.absolute().parent
    marks = scene.parent.parent / "invalid" / scene.name / f"{path.stem}.png"
    if scene.parent.name == "flow" and marks.is_file():
        invalid = read_map(marks) > 0
        if invalid.shape != flow.shape[:2]:
            raise CaffeCompatError(f"{marks} is {size_text(invalid)}, but {path} is {size_text(flow)}")
        flow[invalid] = np.nan
    return flow
