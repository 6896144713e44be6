"""Places a graph's nodes in rows, so that edges run one way and cross little."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from caffe_compat.errors import CaffeCompatError

MAX_PLACES = 100_000
_SWEEPS = 4


@dataclass(eq=False)
class Place:
    """A node's spot, or one that edges pass through. `breadth` is its size along the row."""

    row: int
    breadth: float
    above: list[Place] = field(default_factory=list)
    below: list[Place] = field(default_factory=list)
    position: float = 0.0


def lay_out(breadths: Sequence[float], parents: Sequence[Sequence[int]], gap: float) -> tuple[list[Place], list[Place]]:
    """The nodes' places, and all places. A node's `parents` must come before it."""
    rows = [0] * len(breadths)
    for node, earlier in enumerate(parents):
        rows[node] = max((rows[parent] + 1 for parent in earlier), default=0)
    first_use: dict[int, int] = {}
    for node, earlier in enumerate(parents):
        first_use |= {parent: min(first_use.get(parent, rows[node]), rows[node]) for parent in earlier}
    for node, row in first_use.items():  # an input stands just above its first reader
        rows[node] = rows[node] if parents[node] else row - 1

    nodes = [Place(row, breadth) for row, breadth in zip(rows, breadths, strict=True)]
    places = list(nodes)
    trails = [[node] for node in nodes]  # the long edges from one node share their way
    for lower, earlier in zip(nodes, parents, strict=True):
        for trail in (trails[parent] for parent in dict.fromkeys(earlier)):
            while trail[-1].row < lower.row - 1:
                places.append(Place(trail[-1].row + 1, 0.0))
                _link(trail[-1], places[-1])
                trail.append(places[-1])
            _link(trail[lower.row - 1 - trail[0].row], lower)
        if len(places) > MAX_PLACES:
            raise CaffeCompatError("this graph has too many long edges for a picture; write a .dot file")

    by_row: list[list[Place]] = [[] for _ in range(max(rows) + 1)]
    for place in places:
        by_row[place.row].append(place)
    for sweep in range(2 * _SWEEPS + 1):
        for members in by_row[:: -1 if sweep % 2 else 1]:
            _settle(members, "below" if sweep % 2 else "above", gap)
    return nodes, places


def _link(upper: Place, lower: Place) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _settle(row: list[Place], side: str, gap: float) -> None:
    """Move each place as near to the mean of its neighbours on one side as the others leave room for."""
    from scipy.optimize import isotonic_regression

    wishes = {place: fmean([other.position for other in getattr(place, side)] or [place.position]) for place in row}
    row.sort(key=lambda place: round(wishes[place], 6))
    breadths = np.array([place.breadth + gap for place in row])
    packed = np.cumsum(breadths) - breadths / 2
    shifts = np.array([wishes[place] for place in row]) - packed
    weights = [1.0 if place.breadth else 4.0 for place in row]  # long edges stay straight
    for place, position in zip(row, packed + isotonic_regression(shifts, weights=weights).x, strict=True):
        place.position = float(position)
