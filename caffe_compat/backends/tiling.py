"""Running a large picture as overlapping tiles, with the result that the whole picture would give."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise, product

import numpy as np
from numpy.typing import NDArray

from caffe_compat.graph.locality import Locality
from caffe_compat.schema.signature import Blobs

Results = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class Piece:
    """Along one axis: the input that a tile reads, and the part of it that the tile answers for."""

    start: int
    stop: int
    keep_from: int
    # None for the last tile, which keeps all the rest.
    keep_to: int | None

    def kept(self, scale: Fraction) -> slice:
        """In the tile's own output."""
        stop = None if self.keep_to is None else int((self.keep_to - self.start) * scale)
        return slice(int((self.keep_from - self.start) * scale), stop)


def plan(locality: Locality, size: tuple[int, ...], pixels: int) -> tuple[list[Piece], list[Piece]]:
    """The rows and columns of tiles that compute least, with at most `pixels` in each if the overlap allows that."""
    if math.prod(size) <= pixels:
        return [Piece(0, size[0], 0, None)], [Piece(0, size[1], 0, None)]
    most = 4 * math.ceil(math.prod(size) / pixels)

    def choices(axis: int) -> list[tuple[int, int, int]]:
        """For each way to split the axis: its longest piece, the length of all pieces, and their number."""
        counts = {round(1.05**power) for power in range(math.ceil(math.log(most, 1.05)) + 1)}
        splits = (_split(locality, axis, size[axis], count) for count in counts)
        lengths = ([piece.stop - piece.start for piece in pieces] for pieces in splits)
        return sorted({(max(each), sum(each), len(each)) for each in lengths})

    def cost(pair: tuple[tuple[int, int, int], ...]) -> tuple[int, int]:
        rows, columns = pair
        return max(rows[0] * columns[0], pixels), rows[1] * columns[1]

    rows, columns = min(product(choices(0), choices(1)), key=cost)
    return _split(locality, 0, size[0], rows[2]), _split(locality, 1, size[1], columns[2])


def _split(locality: Locality, axis: int, size: int, count: int) -> list[Piece]:
    """Every piece starts at a multiple of the period, and has the whole's length but for a multiple of it."""
    period, spans = locality.period[axis], [each[axis] for each in locality.outputs.values()]
    before = math.ceil(max(span.start / span.scale for span in spans) / period) * period
    after = max(math.ceil(max(-span.stop / span.scale for span in spans)), 0)
    after += (size - after) % period
    # A tile that is mostly overlap would cost much time and save little memory.
    count = max(min(count, size // (before + after + 2 * period)), 1)
    cuts = [size * index // count // period * period for index in range(count)]
    pieces = [Piece(max(a - before, 0), min(b + after, size), a, b) for a, b in pairwise(cuts)]
    return [*pieces, Piece(max(cuts[-1] - before, 0), size, cuts[-1], None)]


def run_in_tiles(
    run: Callable[[Blobs], Results], blobs: Blobs, locality: Locality, pixels: int, split_batch: bool
) -> Results:
    """`run` sees about `pixels` pixels at a time, at most."""
    batch, _, *size = next(iter(blobs.values())).shape
    together = max(pixels // math.prod(size), 1) if split_batch else batch
    rows, columns = plan(locality, tuple(size), max(pixels // min(together, batch), 1))
    tiles = list(product(range(0, batch, together), rows, columns))
    if len(tiles) == 1:
        return run(blobs)
    results: Results = {}
    # The last tile goes first, because its far corner gives the outputs' size.
    for first, row, column in reversed(tiles):
        samples = slice(first, first + together)
        tile = {
            name: blob[samples, :, row.start : row.stop, column.start : column.stop] for name, blob in blobs.items()
        }
        for name, result in run(tile).items():
            down, across = (span.scale for span in locality.outputs[name])
            part = result[:, :, row.kept(down), column.kept(across)]
            top, left = int(row.keep_from * down), int(column.keep_from * across)
            bottom, right = top + part.shape[2], left + part.shape[3]
            if name not in results:
                results[name] = np.empty((batch, part.shape[1], bottom, right), np.float32)
            results[name][samples, :, top:bottom, left:right] = part
    return results
