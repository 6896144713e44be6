"""True boundaries, and how they follow from a mask or a flow field."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.thinning import thin
from caffe_compat.media import UNKNOWN_FLOW

FLOW_LEVELS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Truth:
    """One picture's boundaries.

    `annotators` is boolean (K, H, W). `known` is boolean (H, W), or None when every pixel is known; where it is false
    nothing is scored, for or against. `votes` is (K, H, W) from 0 to 1, for pictures whose tones are shares of people.
    """

    annotators: NDArray[np.bool_]
    known: NDArray[np.bool_] | None = None
    votes: NDArray[np.float32] | None = None

    @property
    def strengths(self) -> NDArray[Any]:
        """The votes, or else the boundaries themselves."""
        return self.annotators if self.votes is None else self.votes


TruthLike = Truth | NDArray[Any] | Sequence[NDArray[Any]]


def as_truth(truth: TruthLike) -> Truth:
    """Accept also one (H, W) map or several, in which whatever is not zero is a boundary."""
    if isinstance(truth, Truth):
        return truth
    maps = [truth] if isinstance(truth, np.ndarray) and truth.ndim == 2 else list(truth)
    shapes = {np.shape(one) for one in maps}
    if len(shapes) != 1 or np.ndim(maps[0]) != 2:
        raise CaffeCompatError(f"truth must be one or more (H, W) maps of one size, not {sorted(shapes)[:4]}")
    return Truth(np.stack([np.asarray(one) != 0 for one in maps]))


def joined(truths: Sequence[Truth]) -> Truth:
    """The annotators of several truths of one size. A pixel is known if it is known in all."""
    masks = [truth.known for truth in truths if truth.known is not None]
    graded = any(truth.votes is not None for truth in truths)
    return Truth(
        np.concatenate([truth.annotators for truth in truths]),
        np.logical_and.reduce(masks) if masks else None,
        np.concatenate([truth.strengths for truth in truths]) if graded else None,
    )


def truth_from_mask(mask: NDArray[Any], ignore: Sequence[int] = ()) -> Truth:
    """The pixels of an (H, W) label map that differ from their right or lower neighbour, thinned.

    Pixels that have a label in `ignore`, or are compared with one that has, are unknown.
    """
    if mask.ndim != 2:
        raise CaffeCompatError(f"a mask must have the shape (H, W), not {mask.shape}")
    padded = np.pad(mask, ((0, 1), (0, 1)), mode="edge")
    right, below = padded[:-1, 1:], padded[1:, :-1]
    known = ~(np.isin(mask, ignore) | np.isin(right, ignore) | np.isin(below, ignore))
    return Truth(thin(((mask != right) | (mask != below)) & known)[None], None if known.all() else known)


def truth_from_flow(flow: NDArray[Any], levels: Sequence[float] = FLOW_LEVELS) -> Truth:
    """Motion boundaries of an (H, W, 2) flow, after Ilg et al. (2018).

    The norm of the flow's gradient is cut at each level and thinned, and each level counts as an annotator; an empty
    one above the first is dropped. A gradient that rests on unknown flow (NaN, or 1e9 and over) is unknown.
    """
    if flow.ndim != 3 or flow.shape[2] != 2 or min(flow.shape[:2]) < 2:
        raise CaffeCompatError(f"a flow must have the shape (H, W, 2) and be at least 2x2, not {flow.shape}")
    squares = np.zeros(flow.shape[:2], np.float32)
    for component in np.moveaxis(flow.astype(np.float32, copy=False), 2, 0):
        component = np.where(np.abs(component) < UNKNOWN_FLOW, component, np.float32(np.nan))
        along_y, along_x = np.gradient(component)
        squares += along_x**2 + along_y**2 + 0 * component  # a central difference skips its own pixel's NaN
    known = ~np.isnan(squares)
    cuts = [squares >= level**2 for level in levels]
    annotators = np.stack([thin(cut) for k, cut in enumerate(cuts) if k == 0 or cut.any()])
    return Truth(annotators, None if known.all() else known)
