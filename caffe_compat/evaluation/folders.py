"""Scoring a folder of predictions against a folder of truth."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from caffe_compat.errors import CaffeCompatError, listing, located
from caffe_compat.evaluation.counting import Counts, Protocol, count_matches
from caffe_compat.evaluation.drawings import PictureKind, line_width
from caffe_compat.evaluation.labels import BAND, WHITE, LabelScores, Tally, sum_tallies, tally_labels
from caffe_compat.evaluation.pairing import Pair, pair_files
from caffe_compat.evaluation.reading import (
    ARRAY_SUFFIXES,
    JPEG_SUFFIXES,
    is_picture,
    picture_kind,
    read_prediction,
    read_regions,
    read_truth,
    sample_of,
)
from caffe_compat.evaluation.scores import BoundaryScores
from caffe_compat.evaluation.suppression import unit_range
from caffe_compat.files import PathLike
from caffe_compat.media import Array
from caffe_compat.threads import in_threads

logger = logging.getLogger(__name__)

Scores = BoundaryScores | LabelScores
Task = Literal["boundaries", "labels"]
Reader = Callable[[Path], Array]

# SegNet's CamVid, in whose folders the next label is void.
CAMVID_FOLDERS = ("trainannot", "valannot", "testannot")
CAMVID_CLASSES = (
    *("Sky", "Building", "Pole", "Road", "Sidewalk", "Tree"),
    *("Sign", "Fence", "Car", "Pedestrian", "Bicyclist"),
)
_THICK = 1.6  # pixels; a line without diagonal steps counts as up to 1.41
_INVERTED = "look inverted: boundaries must be bright on dark. --invert turns maps round"


@dataclass(frozen=True)
class Settings:
    """The options of `evaluate`. Whatever is None is told from the files."""

    task: Task | None = None
    protocol: Protocol = field(default_factory=Protocol)
    truth_kind: PictureKind | None = None
    invert: bool = False
    classes: int | Sequence[str] | None = None
    ignore: Sequence[int] = ()
    band: int = BAND
    skip_missing: bool = False

    def choose_task(self, likely: Task) -> Task:
        """The task that was asked for or that the options imply, or else the `likely` one."""
        implied = {
            "boundaries": self.protocol != Protocol() or self.invert or self.truth_kind == "lines",
            "labels": self.classes is not None or self.band != BAND,
        }
        tasks: list[Task] = [task for task in ("boundaries", "labels") if implied[task] or task == self.task]
        if len(tasks) > 1:
            raise CaffeCompatError("these options mix boundary maps and label maps; --help says which are for which")
        return tasks[0] if tasks else likely

    def bright(self, soft: Array) -> Array:
        """A map from 0 to 1 with bright boundaries. Grey levels are turned round before they are divided."""
        if not self.invert:
            return unit_range(soft)
        return unit_range(~soft) if soft.dtype.kind == "u" else 1 - unit_range(soft)


def evaluate(
    predictions: PathLike, truth: PathLike, settings: Settings | None = None, predict: Reader | None = None
) -> Scores:
    """Score a folder of boundary maps or label maps against a folder of truth, or one file against another.

    With `predict`, the first folder holds pictures, and the function makes each one's map.

    Raises:
        CaffeCompatError: A file cannot be read or paired, or a map and its truth differ in size.
    """
    settings = settings or Settings()
    pairs = pair_files(Path(predictions), Path(truth), settings.skip_missing)
    truths = [pair.truths[0] for pair in pairs]
    kind = settings.truth_kind or picture_kind(truths)
    labelled = settings.task is None and settings.truth_kind != "lines"
    labelled = labelled and (kind == "masks" or _are_filled(truths)) and _are_label_maps(pairs)
    if settings.choose_task("labels" if labelled else "boundaries") == "labels":
        return _score_label_files(pairs, settings, predict or read_regions)
    if kind == "masks":
        logger.info("The truth is read as masks, and their outlines are scored")
    elif settings.ignore:
        raise CaffeCompatError(f"--ignore is for masks and label maps, and {truth} holds neither")
    return _score_boundary_files(pairs, settings, kind, predict or read_prediction)


def known_classes(truths: Sequence[Path]) -> Sequence[str] | None:
    """The class names of a public data set, recognised by its folder's name and its labels."""
    in_camvid = all(path.absolute().parent.name.lower() in CAMVID_FOLDERS for path in truths)
    if in_camvid and max(read_regions(path).max() for path in sample_of(truths)) == len(CAMVID_CLASSES):
        logger.info("The truth is read as CamVid's: %d classes, then void", len(CAMVID_CLASSES))
        return CAMVID_CLASSES
    return None


def warn_of_thick_truth(widths: Sequence[float], protocol: Protocol) -> None:
    """`widths` holds the width of each picture's true lines."""
    thick = [width for width in widths if width > _THICK]
    if thick and not protocol.thin_truth and len(thick) >= len(widths) / 10:
        logger.warning(
            "The true lines of %d of %d pictures are about %.0f pixels wide, and a map can match only one pixel of "
            "that. --thin-truth thins them; --truth-kind masks scores their outlines",
            *(len(thick), len(widths), np.median(thick)),
        )


def _are_filled(paths: Sequence[Path]) -> bool:
    """Among label maps, strokes are masks of thin things such as roads."""
    return picture_kind(paths, thick_lines=False) == "masks"


def _are_label_maps(pairs: Sequence[Pair]) -> bool:
    """Predicted labels are whole numbers, about as few as the truth's, and fill regions."""
    predictions = sample_of([pair.prediction for pair in pairs])
    for path in predictions:
        suffix = path.suffix.lower()
        if suffix in JPEG_SUFFIXES or (suffix in ARRAY_SUFFIXES and (read_regions(path) % 1).any()):
            return False
    predicted, true = (
        np.unique(np.concatenate([np.unique(read_regions(path)) for path in paths]))
        for paths in (predictions, sample_of([pair.truths[0] for pair in pairs]))
    )
    if np.isin(predicted, (0, 1, WHITE)).all():  # masks, or boundaries cut at a threshold
        return true.size <= 3 and _are_filled(predictions)
    return bool(predicted[predicted != WHITE].max() <= 2 * true[true != WHITE].max(initial=0) + 1)


def _score_label_files(pairs: Sequence[Pair], settings: Settings, predict: Reader) -> LabelScores:
    def tally(pair: Pair) -> Tally:
        if len(pair.truths) > 1 or not is_picture(pair.truths[0]):
            raise CaffeCompatError(f"{listing(pair.truths, 2)}: a label map is scored against one picture of labels")
        predicted, true = predict(pair.prediction), read_regions(pair.truths[0])
        with located(f"{pair.prediction} against {pair.truths[0]}"):
            return tally_labels(predicted, true, settings.band)

    classes = known_classes([pair.truths[0] for pair in pairs]) if settings.classes is None else settings.classes
    scores = sum_tallies(in_threads(tally, pairs), classes, settings.ignore, settings.band)
    if classes is None and not settings.ignore and len(scores.names) > 2 and not scores.whole.matrix[:, -2].any():
        logger.warning("The last label is never predicted. If it means void, pass --ignore %s", scores.names[-1])
    return scores


def _score_boundary_files(
    pairs: Sequence[Pair], settings: Settings, kind: PictureKind, predict: Reader
) -> BoundaryScores:
    def count(pair: Pair) -> tuple[Counts, str | None, float]:
        soft, truth = predict(pair.prediction), read_truth(*pair.truths, kind=kind, ignore=settings.ignore)
        with located(f"{pair.prediction} against {pair.truths[0]}"):
            soft = settings.bright(soft)
            return (
                count_matches(soft, truth, settings.protocol),
                _map_warning(soft, settings),
                line_width(truth.annotators[0]),
            )

    counts, warnings, widths = zip(*in_threads(count, pairs), strict=True)
    warn_of_thick_truth(widths, settings.protocol)
    for warning in filter(None, dict.fromkeys(warnings)):
        affected = [pair.prediction for pair, found in zip(pairs, warnings, strict=True) if found == warning]
        if warning == _INVERTED or len(affected) > len(pairs) / 2:
            logger.warning("%d of %d maps, such as %s, %s", len(affected), len(pairs), affected[0], warning)
    return BoundaryScores(counts, settings.protocol, [pair.name for pair in pairs])


def _map_warning(soft: Array, settings: Settings) -> str | None:
    """A warning if the map does not seem to suit the settings."""
    if np.count_nonzero(soft > 0.5) > 0.6 * soft.size:
        return _INVERTED
    if 0 < soft.max() < settings.protocol.levels[0]:
        return "stay below the lowest threshold: a picture's full strength is white"
    marked = (soft > 0.05).view(np.uint8)
    if settings.protocol.nms and cv2.erode(marked, np.ones((3, 3), np.uint8)).sum() < marked.sum() / 25:
        return "look thin already: --no-nms scores them as they are"
    return None
