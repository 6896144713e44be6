"""Products in int16, which a processor takes in pairs and so at up to twice the rate of fp32.

Inputs are scaled as they come, a few pixels at a time, so nothing is calibrated and nothing can be out of range.
"""

import numpy as np

from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.simd import Code, Value

# The magnitude that the largest of some inputs is scaled to.
INPUT_RANGE = 2**14
# Stands in for the largest of nothing but zeros.
TINY = 1e-30


def pack_weights(weights: Floats, words: Floats, input_range: int = INPUT_RANGE) -> Floats:
    """Fill `words`, (..., inputs / 2, outputs), from `weights`, (..., inputs / 2, outputs * 2), which it spoils.

    Gives the factors, (..., outputs), that turn sums back into floats.
    """
    sizes = np.abs(weights)
    total, largest = sizes.sum(-2), sizes.max(-2)
    total, largest = total[..., ::2] + total[..., 1::2], np.maximum(largest[..., ::2], largest[..., 1::2])
    # No input can overflow a sum, even if every weight rounds away from zero.
    room = 2**31 / (input_range + 1) - 2 * weights.shape[-2]
    scales: Floats = np.maximum(np.maximum(total / room, largest / (2**15 - 1)), TINY)
    weights /= scales.repeat(2, axis=-1)[..., None, :]
    words.view(np.int16)[...] = np.rint(weights, out=weights)
    return scales


def input_gain(code: Code, magnitudes: Value, input_range: Value) -> tuple[Value, Value]:
    """What inputs are multiplied by, given each lane's largest magnitude, and its inverse."""
    largest = code.across(Value.at_least, magnitudes)
    return input_range / largest, largest / input_range
