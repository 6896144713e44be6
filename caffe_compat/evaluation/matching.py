"""Exact one-to-one matching of predicted and true pixels, at every threshold in one sweep.

The best matching has the most pairs and, among those, the least total distance. Lowering the threshold switches only a
few pixels on or off, so the matching is repaired rather than solved again. Each node has a price, as in the Hungarian
method: the prices at an edge's ends add up to at least its weight, and to exactly that in a matched pair. The matching
is the best one once every unmatched node's price is zero.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_compat.jit import compiled, inlined

PAIR_REWARD = 1 << 24  # in hundredths of a pixel: one more pair outweighs any detour
TIE_BITS = 28  # the low bits of a weight only break ties
TIE_MIXER = 165902235  # odd, and near 2**28 divided by the golden ratio
SWITCHED_OFF = 1 << 61  # a price at which no edge is worth taking
UNREACHED = 1 << 60
NOBODY = -1

Integers = NDArray[np.int64]


class BipartiteGraph(NamedTuple):
    """The pairs of pixels that may be matched, as adjacency lists both ways.

    The predicted pixels are the first nodes and the true pixels follow.
    """

    first_edge: NDArray[np.uint64]  # unsigned, so that indexing needs no test for negative values
    target: NDArray[np.uint32]
    weight: Integers


class Matcher:
    """Matches one picture's predicted pixels against any number of annotators.

    Pixels are indices into a flattened picture of `shape`, at least `radius` away from its sides. Bit t % 64 of
    `present[t // 64, i]` says whether `pixels[i]` is predicted at step t.
    """

    def __init__(self, pixels: Integers, present: Integers, steps: int, shape: tuple[int, ...], radius: float) -> None:
        reach = int(radius)
        dy, dx = np.mgrid[-reach : reach + 1, -reach : reach + 1]
        near = dy * dy + dx * dx <= radius * radius
        self._offsets = (dy * shape[1] + dx)[near]
        self._gains = (PAIR_REWARD - np.rint(100 * np.hypot(dy, dx)[near]).astype(np.int64)) << TIE_BITS
        self._node_at = np.full(shape[0] * shape[1], NOBODY, np.int32)
        self._node_at[pixels] = np.arange(pixels.size)
        self._pixels, self._present, self._steps = pixels, np.ascontiguousarray(present), steps

    def match(self, true_pixels: Integers, annotator: int) -> Integers:
        """Bits laid out like `present`, set where the predicted pixel is matched at that step."""
        # Distinct bonuses make the set of matched pixels unique, and differ by annotator so that no pixel is favoured.
        bonuses = self._pixels * ((2 * annotator + 1) * TIE_MIXER % (1 << TIE_BITS)) % (1 << TIE_BITS)
        graph = _link(self._node_at, true_pixels, self._offsets, self._gains, bonuses)
        return _sweep(graph, self._present, self._steps)


@compiled
def _link(
    node_at: NDArray[np.int32], true: Integers, offsets: Integers, gains: Integers, bonuses: Integers
) -> BipartiteGraph:
    predicted = bonuses.size
    # Degrees go two places up, so that filling the lists moves each running sum to where its node's list ends.
    cursor = np.zeros(predicted + true.size + 2, np.int64)
    for j, pixel in enumerate(true):
        for offset in offsets:
            if node_at[pixel + offset] != NOBODY:
                cursor[node_at[pixel + offset] + 2] += 1
                cursor[predicted + j + 2] += 1
    cursor = np.cumsum(cursor)
    target, weight = np.empty(cursor[-1], np.uint32), np.empty(cursor[-1], np.int64)
    for j, pixel in enumerate(true):
        for k, offset in enumerate(offsets):
            i = np.int64(node_at[pixel + offset])
            if i != NOBODY:
                for source, other in ((i, predicted + j), (predicted + j, i)):
                    target[cursor[source + 1]], weight[cursor[source + 1]] = other, gains[k] + bonuses[i]
                    cursor[source + 1] += 1
    return BipartiteGraph(cursor[:-1].astype(np.uint64), target, weight)


@compiled
def _sweep(graph: BipartiteGraph, present: Integers, steps: int) -> Integers:
    first_edge = graph.first_edge
    predicted, nodes = present.shape[1], first_edge.size - 1
    linked = np.flatnonzero(first_edge[1 : predicted + 1] != first_edge[:predicted]).astype(np.uint32)
    price, mate = np.zeros(nodes, np.int64), np.full(nodes, NOBODY, np.int32)
    price[:predicted] = SWITCHED_OFF
    unsettled, matched = np.empty(nodes, np.int32), np.zeros_like(present)
    for step in range(steps):
        word, bit = step >> 6, 1 << (step & 63)
        count = _switch(graph, linked, present[word], bit, price, mate, unsettled)
        _settle(graph, unsettled[:count], price, mate)
        for node in range(predicted, nodes):
            if mate[node] != NOBODY:
                matched[word, mate[node]] |= bit
    return matched


@inlined
def _switch(
    graph: BipartiteGraph,
    linked: NDArray[np.uint32],
    present: Integers,
    bit: int,
    price: Integers,
    mate: NDArray[np.int32],
    unsettled: NDArray[np.int32],
) -> int:
    """Switch predicted pixels on and off for a step. Lists the nodes left unmatched at a price, and counts them."""
    first_edge, target, weight = graph
    count = 0
    for node in linked:
        wanted, was_on = present[node] & bit != 0, price[node] != SWITCHED_OFF
        if wanted == was_on:
            continue
        if wanted:
            price[node] = 0
            for edge in range(first_edge[node], first_edge[node + 1]):
                price[node] = max(price[node], weight[edge] - price[target[edge]])
            unsettled[count] = node
            count += 1
        else:
            if mate[node] != NOBODY:
                unsettled[count], mate[mate[node]] = mate[node], NOBODY
                count += 1
            price[node], mate[node] = SWITCHED_OFF, NOBODY
    return count


@compiled
def _settle(graph: BipartiteGraph, roots: NDArray[np.int32], price: Integers, mate: NDArray[np.int32]) -> None:
    """Match each root or bring its price to zero, by Dijkstra's search over alternating paths.

    A path ends at a free node on the other side, or at a node on the root's side that gives up its mate.
    """
    first_edge, target, weight = graph
    distance, came_from = np.full(price.size, UNREACHED, np.int64), np.empty(price.size, np.int32)
    frontier, visited = np.empty(price.size, np.uint32), np.empty(price.size, np.uint32)
    for root in roots:
        if mate[root] != NOBODY or price[root] == 0:
            continue
        node, travelled, shortest, free_end, giver, waiting, seen = root, 0, UNREACHED, NOBODY, NOBODY, 0, 0
        while True:
            base = travelled + price[node]
            if base < shortest:
                shortest, free_end, giver = base, NOBODY, node
            for edge in range(first_edge[node], first_edge[node + 1]):
                other = target[edge]
                length = base + price[other] - weight[edge]
                if length < min(shortest, distance[other]):
                    came_from[other] = node
                    if mate[other] == NOBODY:
                        shortest, free_end = length, other
                    else:
                        if distance[other] == UNREACHED:
                            frontier[waiting] = other
                            waiting += 1
                        distance[other] = length
            travelled, nearest = shortest, NOBODY
            for k in range(waiting):  # frontiers are short, so a scan beats a heap
                if distance[frontier[k]] < travelled:
                    travelled, nearest = distance[frontier[k]], k
            if nearest == NOBODY:
                break
            visited[seen], node = frontier[nearest], mate[frontier[nearest]]
            seen, waiting = seen + 1, waiting - 1
            frontier[nearest] = frontier[waiting]

        price[root] -= shortest
        for k in range(seen):
            other = visited[k]
            price[other] += shortest - distance[other]
            price[mate[other]] -= shortest - distance[other]
            distance[other] = UNREACHED
        for k in range(waiting):
            distance[frontier[k]] = UNREACHED

        if free_end == NOBODY:
            free_end, mate[giver] = mate[giver], NOBODY
        while free_end != NOBODY:  # swap the pairs along the path, back to the root
            node = came_from[free_end]
            displaced = mate[node]
            mate[free_end], mate[node] = node, free_end
            free_end = displaced
