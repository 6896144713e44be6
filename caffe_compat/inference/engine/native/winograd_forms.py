"""Winograd's F(4x4, 3x3): 36 multiplications for 16 outputs, where the definition takes 144.

For a 6x6 patch d and a 3x3 filter g, the outputs are OUTPUT (FILTER g FILTER' * INPUT d INPUT') OUTPUT', with * taken
element by element. Summing that product over the input channels makes it 36 matrix products.
"""

import numpy as np
from numpy.typing import NDArray

from caffe_compat.inference.engine.native.memory import aligned
from caffe_compat.inference.engine.native.products import Block
from caffe_compat.rewrites.ops import Floats

TILE, PATCH = 4, 6
PLANES = PATCH * PATCH
# In int16, the magnitude that a patch's largest value is scaled to.
INPUT_RANGE = 2**14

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
        if not pairs:
            np.matmul(both_ways, taps, out=target.reshape(PLANES, -1))
            continue
        planes = (both_ways @ taps).reshape(PLANES, -1, 2 * block.width)
        sizes = np.abs(planes)
        total, largest = sizes.sum(1), sizes.max(1)
        total, largest = total[:, ::2] + total[:, 1::2], np.maximum(largest[:, ::2], largest[:, 1::2])
        # No input can overflow a sum, even if every weight rounds away from zero.
        room = 2**31 / (INPUT_RANGE + 1) - channels
        scale[...] = np.maximum(np.maximum(total / room, largest / (2**15 - 1)), 1e-30)
        planes /= scale.repeat(2, axis=1)[:, None]
        target.view(np.int16)[...] = np.rint(planes, out=planes)
    return words, scales
