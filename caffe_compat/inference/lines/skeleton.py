"""Lines one pixel wide as a graph of their pixels."""

import numpy as np
from numpy.typing import NDArray

from caffe_compat.jit import compiled, inlined
from caffe_compat.media import Array

Indices = NDArray[np.int64]

_LOOK_AHEAD = 6  # the pixels over which a line's direction is measured


class Skeleton:
    """`points` are the (N, 2) x and y of a thinned mask's pixels; `links` holds the up to four neighbours of each."""

    def __init__(self, mask: Array) -> None:
        width = mask.shape[1] + 2
        pixels = np.flatnonzero(np.pad(mask, 1))
        self.points = np.column_stack([pixels % width - 1, pixels // width - 1])
        self.links = _links(pixels, width)
        self.degrees = np.count_nonzero(self.links >= 0, axis=1)

    def ends(self) -> tuple[Indices, Array]:
        """The free ends, and the unit vectors in which their lines head."""
        ends = np.flatnonzero(self.degrees == 1)
        return ends, _headings(self.points, self.links, self.degrees, ends)

    def spurs(self, longest: int) -> Indices:
        """The pixels of short branches from a free end to a junction."""
        return np.flatnonzero(_spurs(self.links, self.degrees, longest))

    def strokes(self) -> tuple[Indices, Indices, Indices]:
        """Cover each link once, going straight on at junctions. A loop ends on its first pixel.

        Gives the pixels of all strokes in a row, where each stroke ends in that row, and for each pixel the two between
        which it lies. A pixel that no stroke passes through lies between itself and itself.
        """
        between = _between(self.points, self.links, self.degrees)
        return (*_strokes(self.links, self.degrees, between), between)


@compiled
def _links(pixels: Indices, width: int) -> Indices:
    """Rows end in -1. Pixels that touch at a corner are linked only if no third one joins them."""
    links = np.full((pixels.size, 4), -1)
    counts = np.zeros(pixels.size, np.int64)
    below = 0
    for node, pixel in enumerate(pixels):
        while below < pixels.size and pixels[below] < pixel + width - 1:
            below += 1
        has_left = node > 0 and pixels[node - 1] == pixel - 1
        has_right = node + 1 < pixels.size and pixels[node + 1] == pixel + 1
        has_below = False
        for other in range(below, min(below + 2, pixels.size)):
            has_below |= pixels[other] == pixel + width
        for other in (node + 1, below, below + 1, below + 2):
            step = pixels[other] - pixel if other < pixels.size else 0
            is_corner = (step == width - 1 and not has_left) or (step == width + 1 and not has_right)
            is_new = counts[node] == 0 or links[node, counts[node] - 1] != other
            if is_new and (step in (1, width) or (is_corner and not has_below)):
                links[node, counts[node]], links[other, counts[other]] = other, node
                counts[node] += 1
                counts[other] += 1
    return links


@inlined
def _onward(pairs: Indices, node: int, previous: int) -> int:
    return int(pairs[node, 1] if pairs[node, 0] == previous else pairs[node, 0])


@compiled
def _direction(points: Indices, links: Indices, degrees: Indices, start: int, node: int) -> tuple[float, float]:
    """The unit vector of the branch that leaves `start` through `node`."""
    previous = start
    for _ in range(_LOOK_AHEAD - 1):
        if degrees[node] != 2 or _onward(links, node, previous) == start:
            break
        previous, node = node, _onward(links, node, previous)
    x, y = points[node, 0] - points[start, 0], points[node, 1] - points[start, 1]
    return x / np.hypot(x, y), y / np.hypot(x, y)


@compiled
def _headings(points: Indices, links: Indices, degrees: Indices, ends: Indices) -> Array:
    headings = np.empty((ends.size, 2))
    for number, end in enumerate(ends):
        x, y = _direction(points, links, degrees, end, links[end, 0])
        headings[number, 0], headings[number, 1] = -x, -y
    return headings


@compiled
def _spurs(links: Indices, degrees: Indices, longest: int) -> Array:
    is_spur = np.zeros(degrees.size, np.bool_)
    branch = np.empty(longest, np.int64)
    for end in range(degrees.size):
        if degrees[end] != 1:
            continue
        branch[0], length, node = end, 1, links[end, 0]
        while degrees[node] == 2 and length < longest:
            branch[length], node = node, _onward(links, node, branch[length - 1])
            length += 1
        for step in range(length if degrees[node] > 2 else 0):
            is_spur[branch[step]] = True
    return is_spur


@compiled
def _between(points: Indices, links: Indices, degrees: Indices) -> Indices:
    between = np.empty((degrees.size, 2), np.int64)
    for node in range(degrees.size):
        between[node, 0], between[node, 1] = (links[node, 0], links[node, 1]) if degrees[node] == 2 else (node, node)
        straightest = 0.0
        for first in range(degrees[node] if degrees[node] > 2 else 0):
            x, y = _direction(points, links, degrees, node, links[node, first])
            for second in range(first):
                other_x, other_y = _direction(points, links, degrees, node, links[node, second])
                cosine = x * other_x + y * other_y
                if cosine < straightest:
                    straightest, between[node, 0], between[node, 1] = cosine, links[node, first], links[node, second]
    return between


@compiled
def _strokes(links: Indices, degrees: Indices, between: Indices) -> tuple[Indices, Indices]:
    row, stops = np.empty(degrees.sum(), np.int64), np.empty(degrees.sum() // 2, np.int64)
    length = count = 0
    is_drawn = np.zeros(links.shape, np.bool_)
    for loops in (False, True):  # what is left after the strokes that have ends
        for start in range(degrees.size):
            for side in range(degrees[start]):
                node = links[start, side]
                if is_drawn[start, side] or (not loops and node in (between[start, 0], between[start, 1])):
                    continue
                row[length], previous = start, start
                length += 1
                while True:
                    row[length] = node
                    length += 1
                    for each in range(4):
                        is_drawn[previous, each] |= links[previous, each] == node
                        is_drawn[node, each] |= links[node, each] == previous
                    if previous not in (between[node, 0], between[node, 1]) or (loops and node == start):
                        break
                    previous, node = node, _onward(between, node, previous)
                stops[count] = length
                count += 1
    return row[:length], stops[:count]
