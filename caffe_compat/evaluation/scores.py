"""The benchmark's scores, from the counts of each picture."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.counting import Counts, Protocol, count_matches
from caffe_compat.evaluation.truth import TruthLike
from caffe_compat.threads import in_threads

Floats = NDArray[np.float64]


def f_measure(recall: Any, precision: Any) -> Any:
    return 2 * recall * precision / np.maximum(recall + precision, np.finfo(float).eps)


class Point(NamedTuple):
    threshold: float
    recall: float
    precision: float
    f: float


class Curve(NamedTuple):
    """Recall and precision at rising thresholds."""

    thresholds: Floats
    recall: Floats
    precision: Floats

    @classmethod
    def from_table(cls, thresholds: Floats, table: NDArray[np.int64]) -> Curve:
        return cls(thresholds, *_rates(table))

    def best(self) -> Point:
        """The largest F, with 100 interpolated points from each threshold to the next."""
        coarse = np.arange(self.thresholds.size)
        fine = np.linspace(0, coarse[-1], 99 * coarse[-1] + 1)
        thresholds, recall, precision = (np.interp(fine, coarse, values) for values in self)
        f = f_measure(recall, precision)
        return Point(*(float(values[f.argmax()]) for values in (thresholds, recall, precision, f)))

    def average_precision(self) -> float:
        """The benchmark's AP: precision interpolated at 101 recalls, and zero outside the recalls that occur."""
        recall, first = np.unique(self.recall, return_index=True)
        if recall.size < 2:
            return 0.0
        return float(np.interp(np.arange(101) / 100, recall, self.precision[first], 0, 0).sum() / 100)

    def stepwise_precision(self) -> float:
        """The thesis's AP (equation 5.3): each threshold's precision times the recall that it adds.

        Thinning can lose recall as the threshold falls. Such a threshold adds none.
        """
        reached = np.maximum.accumulate(self.recall[::-1])
        return float(np.sum(self.precision[::-1] * np.diff(reached, prepend=0)))

    def recall_at_half_precision(self) -> float | None:
        by_falling_recall = np.unique(self.recall, return_index=True)[1][::-1]
        precision, first = np.unique(self.precision[by_falling_recall], return_index=True)
        if precision[-1] < 0.5:
            return None
        return float(np.interp(0.5, precision, self.recall[by_falling_recall][first]))


@dataclass(frozen=True)
class BoundaryScores:
    """A data set's scores. `counts` holds each picture's in the order given, as does `names` if they have any."""

    counts: Sequence[Counts]
    protocol: Protocol
    names: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.counts:
            raise CaffeCompatError("there are no maps to score")

    @property
    def curve(self) -> Curve:
        return Curve.from_table(self.protocol.levels, np.sum([one.table for one in self.counts], axis=0))

    @property
    def ods(self) -> float:
        """F at the best threshold for the whole set."""
        return self.curve.best().f

    @property
    def ois_rates(self) -> tuple[float, float]:
        """Recall and precision when each picture has its own best threshold."""
        rows = [one.table[f_measure(*_rates(one.table)).argmax()] for one in self.counts]
        recall, precision = _rates(np.sum(rows, axis=0))
        return float(recall), float(precision)

    @property
    def ois(self) -> float:
        return float(f_measure(*self.ois_rates))

    @property
    def ap(self) -> float:
        return self.curve.average_precision()

    @property
    def r50(self) -> float | None:
        """Recall at precision 0.5; None if precision never gets there."""
        return self.curve.recall_at_half_precision()

    @property
    def annotator_map(self) -> float:
        """The thesis's mean AP (equation 5.4): the k-th annotation of every picture is scored alone, for each k.

        Where pictures have unequal numbers of annotations, each k weighs as much as the pictures that have one.
        """
        precisions, weights = [], []
        for k in range(max(one.true.size for one in self.counts)):
            having = [one for one in self.counts if k < one.true.size]
            pairs = np.sum([one.pairs[k] for one in having], axis=0)
            recall = pairs / max(sum(one.true[k] for one in having), 1)
            precision = pairs / np.maximum(np.sum([one.predicted for one in having], axis=0), 1)
            precisions.append(Curve(self.protocol.levels, recall, precision).stepwise_precision())
            weights.append(len(having))
        return float(np.average(precisions, weights=weights))

    def summary(self) -> dict[str, Any]:
        """What `evaluate --json` prints. The threshold, recall and precision are those of ODS."""
        best = self.curve.best()
        return {
            "ODS": best.f,
            "OIS": self.ois,
            "AP": self.ap,
            "R50": self.r50,
            "annotator_mAP": self.annotator_map,
            "threshold": best.threshold,
            "recall": best.recall,
            "precision": best.precision,
            "images": len(self.counts),
        }


def score_boundaries(maps: Iterable[NDArray[Any]], truths: Iterable[TruthLike], **protocol: Any) -> BoundaryScores:
    """Score soft (H, W) maps, edges bright, on all cores. Both arguments may be generators.

    A truth is a `Truth`, a binary map, or several binary maps. The keywords are the fields of `Protocol`.

    Raises:
        CaffeCompatError: The maps and the truths differ in number or in size.
    """
    settings = Protocol(**protocol)
    counts = in_threads(lambda pair: count_matches(*pair, settings), zip_with_truth(maps, truths))
    return BoundaryScores(list(counts), settings)


def zip_with_truth[Prediction, GroundTruth](
    predictions: Iterable[Prediction], truths: Iterable[GroundTruth]
) -> Iterable[tuple[Prediction, GroundTruth]]:
    for number, (prediction, truth) in enumerate(zip_longest(predictions, truths), 1):
        if prediction is None or truth is None:
            raise CaffeCompatError(f"picture {number} has no {'prediction' if prediction is None else 'truth'}")
        yield prediction, truth


def _rates(table: NDArray[np.int64]) -> tuple[Floats, Floats]:
    return table[..., 0] / np.maximum(table[..., 1], 1), table[..., 2] / np.maximum(table[..., 3], 1)
