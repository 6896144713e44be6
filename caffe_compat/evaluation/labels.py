"""Scores of label maps: accuracy and IoU, over whole pictures and near true boundaries."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.counting import check_same_size
from caffe_compat.evaluation.scores import Floats, zip_with_truth
from caffe_compat.threads import in_threads

BAND = 5
LARGEST_LABEL = 65535
MOST_CLASSES = 4096
WHITE = 255  # the object in a black-and-white mask, and void among other labels

Tally = Counter[tuple[int, int, bool]]  # pixels by true label, predicted label, and whether they lie in the band


@dataclass(frozen=True)
class Confusion:
    """Pixels by true class (rows) and predicted class. One more column counts predictions that are no class."""

    matrix: NDArray[np.int64]

    @property
    def global_average(self) -> float:
        """The share of pixels that are right."""
        return float(np.trace(self.matrix) / self.matrix.sum()) if self.matrix.any() else float("nan")

    @property
    def accuracy(self) -> Floats:
        """For each class, the share of its pixels that are right; NaN if the truth never has it."""
        return self._hits_over(self.matrix.sum(1))

    @property
    def iou(self) -> Floats:
        """For each class, intersection over union; NaN if neither the truth nor the prediction has it."""
        return self._hits_over(self.matrix.sum(1) + self.matrix.sum(0)[:-1] - np.diag(self.matrix))

    @property
    def class_average(self) -> float:
        return float(np.nanmean(self.accuracy)) if self.matrix.any() else float("nan")

    @property
    def mean_iou(self) -> float:
        return float(np.nanmean(self.iou)) if self.matrix.any() else float("nan")

    def _hits_over(self, totals: NDArray[np.int64]) -> Floats:
        return np.where(totals > 0, np.diag(self.matrix) / np.maximum(totals, 1), np.nan)


@dataclass(frozen=True)
class LabelScores:
    """A data set's scores over all pixels (`whole`) and within `band_width` pixels of a true boundary (`band`)."""

    names: Sequence[str]
    whole: Confusion
    band: Confusion
    band_width: int
    images: int
    region_overlap: float | None = None
    """With two classes, DAVIS's J: the second one's IoU, averaged over the pictures. Rightly finding none scores 1."""

    def summary(self) -> dict[str, Any]:
        """What `evaluate --json` prints. A score that is not defined is None."""

        def number(value: float) -> float | None:
            return None if np.isnan(value) else float(value)

        return {
            "global_average": number(self.whole.global_average),
            "class_average": number(self.whole.class_average),
            "mean_IoU": number(self.whole.mean_iou),
            **({} if self.region_overlap is None else {"J": self.region_overlap}),
            "band_accuracy": number(self.band.global_average),
            "band_mean_IoU": number(self.band.mean_iou),
            "band_width": self.band_width,
            "class_IoU": dict(zip(self.names, map(number, self.whole.iou), strict=True)),
            "class_accuracy": dict(zip(self.names, map(number, self.whole.accuracy), strict=True)),
            "images": self.images,
        }


def score_labels(
    predictions: Iterable[NDArray[Any]],
    truths: Iterable[NDArray[Any]],
    *,
    classes: int | Sequence[str] | None = None,
    ignore: Sequence[int] = (),
    band: int = BAND,
) -> LabelScores:
    """Score (H, W) label maps on all cores. Both arguments may be generators.

    `classes` is their number or their names, and true labels beyond them are void, as are those in `ignore`. Without it
    every label that occurs is a class, except 255. Maps that hold only 0 and 255 are read as 0 and 1.

    Raises:
        CaffeCompatError: The maps and the truths differ in number or in size.
    """
    tallies = in_threads(lambda pair: tally_labels(*pair, band), zip_with_truth(predictions, truths))
    return sum_tallies(tallies, classes, ignore, band)


def tally_labels(predicted: NDArray[Any], true: NDArray[Any], band: int) -> Tally:
    predicted, true = _as_labels(predicted, "prediction"), _as_labels(true, "truth")
    check_same_size(predicted.shape, true.shape)
    span = int(predicted.max()) + 1
    codes = ((true * span + predicted) * 2 + near_boundaries(true, band)).ravel()
    found, pixels = np.unique(codes, return_counts=True)
    keys = ((code // 2 // span, code // 2 % span, bool(code % 2)) for code in found.tolist())
    return Counter(dict(zip(keys, pixels.tolist(), strict=True)))


def near_boundaries(labels: NDArray[Any], width: int) -> NDArray[np.bool_]:
    """A band of `width` pixels on each side of every change of label. Changes to void count: void often fills seams."""
    if width < 1:
        raise CaffeCompatError(f"the band must be at least 1 pixel wide, not {width}")
    padded = np.pad(labels, 1, mode="edge")
    inside = np.ones(labels.shape, np.uint8)
    for neighbour in (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]):
        inside &= labels == neighbour
    if inside.all():
        return np.zeros(labels.shape, bool)
    # The margin keeps a distance of exactly `width` outside, whichever way float32 rounds it.
    return np.asarray(cv2.distanceTransform(inside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE) < width - 1e-3)


def sum_tallies(
    tallies: Iterable[Tally], classes: int | Sequence[str] | None, ignore: Sequence[int], band: int
) -> LabelScores:
    total: Tally = Counter()
    tallies = list(tallies)
    for tally in tallies:
        total.update(tally)
    if not total:
        raise CaffeCompatError("there are no maps to score")
    keys, pixels = np.array(list(total), np.int64), np.array(list(total.values()))
    count = classes if classes is None or isinstance(classes, int) else len(classes)
    if count is not None and not 1 <= count <= MOST_CLASSES:
        raise CaffeCompatError(f"the number of classes must be from 1 to {MOST_CLASSES}, not {count}")
    for side in (keys[:, 0], keys[:, 1]):
        if count in (None, 2) and WHITE not in ignore and np.isin(side, (0, WHITE)).all():
            side[side == WHITE] = 1

    labels = np.setdiff1d(np.setdiff1d(keys[:, :2], [WHITE]) if count is None else np.arange(count), ignore)
    scored = np.isin(keys[:, 0], labels)
    if not scored.any():
        raise CaffeCompatError("every pixel of the truth is void, so there is nothing to score")
    if labels.size > MOST_CLASSES:
        raise CaffeCompatError(f"the maps hold {labels.size:,} labels; the limit is {MOST_CLASSES:,}")
    position = np.full(LARGEST_LABEL + 1, labels.size)
    position[labels] = np.arange(labels.size)
    true, predicted, in_band = keys[scored].T
    matrices = np.zeros((2, labels.size, labels.size + 1), np.int64)
    np.add.at(matrices, (in_band, position[true], position[predicted]), pixels[scored])
    names = [classes[label] if isinstance(classes, Sequence) else str(label) for label in labels.tolist()]
    names = [name if names.count(name) == 1 else f"{name} ({label})" for name, label in zip(names, labels, strict=True)]
    overlap = None
    if labels.size == 2:
        places = dict(zip(total, position[keys[:, :2]].tolist(), strict=True))
        overlap = float(np.mean([_overlap(tally, places) for tally in tallies]))
    return LabelScores(names, Confusion(matrices.sum(0)), Confusion(matrices[1]), band, len(tallies), overlap)


def _overlap(tally: Tally, places: Mapping[tuple[int, int, bool], list[int]]) -> float:
    """The IoU of the second of two classes. `places` has each key's true and predicted class, or 2 for none."""
    matrix = np.zeros((3, 3))
    for key, pixels in tally.items():
        matrix[*places[key]] += pixels
    union = matrix[1].sum() + matrix[0, 1]
    return float(matrix[1, 1] / union) if union else 1.0


def _as_labels(labels: NDArray[Any], what: str) -> NDArray[np.int64]:
    labels = np.asarray(labels)
    if labels.ndim != 2 or not labels.size or labels.dtype.kind not in "buif":
        raise CaffeCompatError(f"the {what} must be an (H, W) map of class numbers, not {labels.dtype} {labels.shape}")
    if not 0 <= labels.min() <= labels.max() <= LARGEST_LABEL or (labels.dtype.kind == "f" and (labels % 1).any()):
        raise CaffeCompatError(f"the {what} must hold whole class numbers from 0 to {LARGEST_LABEL}, and no colours")
    return labels.astype(np.int64)
