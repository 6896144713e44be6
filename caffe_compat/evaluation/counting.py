"""One picture's hits and misses at every threshold."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.matching import Integers, Matcher
from caffe_compat.evaluation.suppression import suppress, unit_range
from caffe_compat.evaluation.thinning import thin, thin_planes
from caffe_compat.evaluation.truth import TruthLike, as_truth
from caffe_compat.jit import compiled

MOST_THRESHOLDS = 1000
LARGEST_DISTANCE = 0.05


@dataclass(frozen=True)
class Protocol:
    """How boundaries are scored. The defaults are those of BSDS500. `max_dist` is a share of the picture's diagonal."""

    nms: bool = True
    thin: bool = True
    thresholds: int = 99
    max_dist: float = 0.0075
    thin_truth: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.thresholds <= MOST_THRESHOLDS:
            raise CaffeCompatError(f"the number of thresholds must be from 1 to {MOST_THRESHOLDS}: {self.thresholds}")
        if not 0 <= self.max_dist <= LARGEST_DISTANCE:
            raise CaffeCompatError(
                f"the matching distance is a share of the diagonal, from 0 to {LARGEST_DISTANCE}: {self.max_dist}"
            )

    @property
    def levels(self) -> NDArray[np.float64]:
        return np.linspace(1 / (self.thresholds + 1), 1 - 1 / (self.thresholds + 1), self.thresholds)


@dataclass(frozen=True)
class Counts:
    """Pixel counts of one picture with K annotators, at T rising thresholds."""

    pairs: Integers  # (K, T)
    true: Integers  # (K,)
    correct: Integers  # (T,) predicted pixels that are paired for at least one annotator
    predicted: Integers  # (T,)

    @property
    def table(self) -> Integers:
        """(T, 4), with the benchmark's columns cntR, sumR, cntP and sumP."""
        true = np.full_like(self.predicted, self.true.sum())
        return np.column_stack([self.pairs.sum(0), true, self.correct, self.predicted])


def count_matches(soft: NDArray[Any], truth: TruthLike, protocol: Protocol) -> Counts:
    """Suppress, cut at each threshold, thin, and match against each annotator."""
    truth, strength = as_truth(truth), unit_range(soft)
    check_same_size(strength.shape, truth.annotators.shape[1:])
    if protocol.nms:  # the protocol passes suppressed maps through 8-bit files
        strength = np.floor(suppress(strength, benchmark=True) * np.float32(255) + np.float32(0.5)) / np.float64(255)
    radius = protocol.max_dist * float(np.hypot(*strength.shape))
    frame, steps = int(radius) + 1, protocol.thresholds
    strength = np.pad(strength, frame)
    known = np.ones(strength.shape, bool) if truth.known is None else np.pad(truth.known, frame)

    pixels, present = _cut(strength, protocol)
    scored = present.any(axis=0) & known.ravel()[pixels]
    pixels, present = pixels[scored], np.ascontiguousarray(present[:, scored])
    matcher = Matcher(pixels, present, steps, strength.shape, radius)
    pairs, true, correct = [], [], np.zeros_like(present)
    for number, boundaries in enumerate(truth.annotators):
        true_pixels = np.flatnonzero(np.pad(thin(boundaries) if protocol.thin_truth else boundaries, frame) & known)
        matched = matcher.match(true_pixels, number)
        correct |= matched
        pairs.append(_tally(matched, steps))
        true.append(true_pixels.size)
    return Counts(np.array(pairs), np.array(true), _tally(correct, steps), _tally(present, steps))


def check_same_size(predicted: tuple[int, ...], true: tuple[int, ...]) -> None:
    if predicted != true:
        sizes = ["x".join(map(str, shape[::-1])) for shape in (predicted, true)]
        raise CaffeCompatError(f"the prediction's size is {sizes[0]}, but the truth's is {sizes[1]}")


def _cut(strength: NDArray[Any], protocol: Protocol) -> tuple[Integers, Integers]:
    """The pixels that reach the lowest threshold, and for each a bit a step. Step 0 is the highest threshold."""
    levels, values = protocol.levels, strength.ravel()
    pixels = np.flatnonzero(values >= levels[0])
    first_step = levels.size - np.searchsorted(levels, values[pixels], side="right")
    words = []
    for start in range(0, levels.size, 64):
        first_bit = np.clip(first_step - start, 0, 64)
        planes = np.zeros(values.size, np.int64)
        planes[pixels] = np.where(first_bit < 64, -1 << (first_bit & 63), 0)
        if protocol.thin:
            thin_planes(planes, strength.shape[1])
        words.append(planes[pixels])
    return pixels, np.array(words)


@compiled
def _tally(bits: Integers, steps: int) -> Integers:
    """How many pixels have each step's bit, by rising threshold."""
    totals = np.zeros(steps, np.int64)
    for step in range(steps):
        word, total = bits[step >> 6], 0
        for pixel in range(word.size):
            total += (word[pixel] >> (step & 63)) & 1
        totals[steps - 1 - step] = total
    return totals
