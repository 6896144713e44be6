"""Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs, where the definition takes 144.

For a 6x6 patch d and a 3x3 filter g, the outputs are OUTPUT (FILTER g FILTER' * INPUT d INPUT') OUTPUT', with * taken
element by element. Summing that product over the input channels makes it 36 matrix products.
"""

import numpy as np
from numpy.typing import NDArray

from caffe_compat.backends.native.memory import Floats, aligned
from caffe_compat.backends.native.pairs import pack_weights
from caffe_compat.backends.native.products import Block

TILE, PATCH = 4, 6
PLANES = PATCH * PATCH

# Points of a similar size lose fewer digits than the usual 0, 1, -1, 2 and -2.
_POINTS = np.array([0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)])


def _evaluation(terms: int) -> NDArray[np.float64]:
    """From a polynomial's coefficients to its values at the points and at infinity."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INTERPOLATION = np.linalg.inv(_evaluation(PATCH)).T.round(12)
# Scaled so that no transformed value is larger than the patch's largest.
_GAINS = np.abs(_INTERPOLATION).sum(1, keepdims=True)
INPUT = _INTERPOLATION / _GAINS
FILTER = _evaluation(3) * _GAINS
OUTPUT = _evaluation(TILE).T.round(12)


def transformed(weight: Floats, block: Block, pairs: bool) -> tuple[Floats, Floats]:
    """The filters as (blocks, planes, words, width), and for `pairs` of int16 what each sum must be multiplied by."""
    if missing := -weight.shape[1] % block.lanes:
        weight = np.pad(weight, ((0, 0), (0, missing), (0, 0), (0, 0)))
    channels, in_word = weight.shape[1], 1 + pairs
    by_block = block.padded(weight).reshape(-1, block.width, channels // in_word, in_word, 9)
    both_ways = np.kron(FILTER, FILTER).astype(np.float32)
    words = aligned((len(by_block), PLANES, channels // in_word, block.width))
    scales = np.ones((len(by_block), PLANES, block.width), np.float32)
    for filters, target, scale in zip(by_block, words, scales, strict=True):
        taps = filters.transpose(1, 0, 2, 3).reshape(-1, 9).T
        if pairs:
            scale[...] = pack_weights((both_ways @ taps).reshape(PLANES, -1, 2 * block.width), target)
        else:
            np.matmul(both_ways, taps, out=target.reshape(PLANES, -1))
    return words, scales
