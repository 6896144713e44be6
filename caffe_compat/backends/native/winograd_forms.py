"""Winograd's form: a 6x6 patch and a filter of n x n give 7 - n outputs each way, in 36 multiplications.

For a patch d and a filter g, the outputs are O (F g F' * INPUT d INPUT') O', with * taken element by element. Summing
that product over the input channels makes it 36 matrix products. For 3x3 that is a quarter of the definition's.

A larger or strided filter is cut into pieces, each with patches of its own, which count as further input channels.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from caffe_compat.backends.native.memory import Floats, aligned
from caffe_compat.backends.native.pairs import pack_weights
from caffe_compat.backends.native.products import Block
from caffe_compat.graph.ops import Conv

PATCH = 6
PLANES = PATCH * PATCH
MOST_PIECES = 16
# With more, a task would not fit in scratch memory.
_MOST_CHANNELS = 2048

# Points of a similar size lose fewer digits than the usual 0, 1, -1, 2 and -2.
_POINTS = np.array([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)])


def _evaluation(terms: int) -> NDArray[np.float64]:
    """From a polynomial's coefficients to its values at the points and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INTERPOLATION = np.linalg.inv(_evaluation(PATCH)).T.round(12)
# Scaled so that no transformed value is larger than the patch's largest.
_GAINS = np.abs(_INTERPOLATION).sum(1, keepdims=True)
INPUT = _INTERPOLATION / _GAINS


def output_matrix(tile: int) -> NDArray[np.float64]:
    return _evaluation(tile).T.round(12)


@dataclass(frozen=True)
class Form:
    """Pieces of `side` by `side` taps, which lie `stride` taps apart. Each starts at one of the `corners`."""

    side: int
    stride: int
    corners: tuple[tuple[int, ...], ...]

    @property
    def tile(self) -> int:
        return PATCH + 1 - self.side

    @property
    def multiplications(self) -> float:
        """For each output and pair of channels."""
        return len(self.corners) * PLANES / self.tile**2


def best_form(conv: Conv) -> Form | None:
    """The one with the fewest multiplications, if it saves enough of them to be worth a closer look."""
    (rows, columns), (stride, other), (dilation, again) = conv.window.kernel, conv.window.stride, conv.window.dilation
    if (stride, dilation) != (other, again) or min(stride, dilation) > 1:
        return None

    def form(side: int) -> Form:
        starts = ([tap for tap in range(size) if tap // stride % side == 0] for size in (rows, columns))
        return Form(side, stride, tuple(product(*starts)))

    best = min(map(form, (3, 4, 5)), key=lambda each: each.multiplications)
    fits = len(best.corners) <= MOST_PIECES and len(best.corners) * conv.weight.shape[1] <= _MOST_CHANNELS
    return best if fits and best.multiplications < 0.7 * rows * columns else None


@cache
def _filter_matrix(side: int) -> Floats:
    one_way = _evaluation(side) * _GAINS
    return np.kron(one_way, one_way).astype(np.float32)


def transformed(weight: Floats, form: Form, block: Block, pairs: bool) -> tuple[Floats, Floats]:
    """The filters as (blocks, planes, words, width), and for `pairs` of int16 what each sum must be multiplied by."""
    side, (outputs, inputs) = form.side, weight.shape[:2]
    pieces = np.zeros((outputs, len(form.corners), inputs + -inputs % block.lanes, side, side), np.float32)
    for index, (top, left) in enumerate(form.corners):
        taps = weight[:, :, top :: form.stride, left :: form.stride][:, :, :side, :side]
        pieces[:, index, :inputs, : taps.shape[2], : taps.shape[3]] = taps
    channels, in_word = pieces.shape[1] * pieces.shape[2], 1 + pairs
    by_block = block.padded(pieces).reshape(-1, block.width, channels // in_word, in_word, side * side)
    both_ways = _filter_matrix(side)
    words = aligned((len(by_block), PLANES, channels // in_word, block.width))
    scales = np.ones((len(by_block), PLANES, block.width), np.float32)
    for filters, target, scale in zip(by_block, words, scales, strict=True):
        taps = filters.transpose(1, 0, 2, 3).reshape(-1, side * side)
        if pairs:
            scale[...] = pack_weights((both_ways @ taps.T).reshape(PLANES, -1, 2 * block.width), target)
        else:  # in products too small to wake BLAS's threads, which would spin on during training
            parts = taps.reshape(len(target[0]) // 8, -1, side * side)
            np.matmul(both_ways, parts.mT, out=target.reshape(PLANES, len(parts), -1).swapaxes(0, 1))
    return words, scales


def untransformed(words: Floats, form: Form, shape: tuple[int, ...]) -> Floats:
    """The adjoint of `transformed`, which makes the gradient of its words that of filters of `shape`."""
    (blocks, _, _, width), side = words.shape, form.side
    taps = _filter_matrix(side).T @ words.swapaxes(1, 2)
    pieces = taps.reshape(blocks, len(form.corners), -1, side, side, width).transpose(1, 0, 5, 2, 3, 4)
    filters = np.empty((blocks, width, *shape[1:]), np.float32)
    for piece, (top, left) in zip(pieces, form.corners, strict=True):
        target = filters[..., top :: form.stride, left :: form.stride][..., :side, :side]
        target[...] = piece[:, :, : shape[1], : target.shape[3], : target.shape[4]]
    return filters.reshape(-1, *shape[1:])[: shape[0]]
