"""Samples of any type and range as 8 bits.

A file's type does not tell which value is white: cameras put 10 or 12 bits into 16, and floats run to 1, to 255 or to
anything. So white is found from the values.
"""

import numpy as np

from caffe_compat.media import Array, Picture

_USUAL_BITS = (1, 8, 10, 12, 14, 16)
_OUTLIERS = 0.001  # the share of values at each end, such as hot pixels, that do not set the range
_OVERSHOOT = 0.1  # as resampling and sharpening leave
_DIMMEST = 1 / 16  # floats that fill less of a usual range are not on that scale
_NO_DATA = 1e30  # rasters mark gaps with the largest float


def eight_bit(samples: Array) -> Picture:
    """Scaled from the narrowest usual range that holds them, or else stretched from their own. NaN is black."""
    if samples.dtype == np.uint8:
        return samples
    low, high = _range(samples)
    if low < -_OVERSHOOT * high:
        return _scaled(samples, low, high)
    if samples.dtype.kind in "iu" and high > 1:
        needed = int(high).bit_length()
        bits = min(
            next((bits for bits in _USUAL_BITS if bits >= needed), needed), np.iinfo(samples.dtype).max.bit_length()
        )
        return np.asarray(samples.clip(0, 2**bits - 1) >> max(bits - 8, 0), np.uint8)
    whites = (2**bits - 1 for bits in _USUAL_BITS)
    return _scaled(samples, 0, next((white for white in whites if _DIMMEST <= high / white <= 1 + _OVERSHOOT), high))


def _scaled(samples: Array, black: float, white: float) -> Picture:
    values = np.nan_to_num(samples.astype(np.result_type(samples, np.float32)), copy=False, nan=black)
    values = (values.clip(black, white) - black) / (white - black or 1)
    return np.asarray(np.rint(255 * values), np.uint8)


def _range(samples: Array) -> tuple[float, float]:
    """The lowest and highest value but for outliers. Zeros do not count, so that sparse lines are no outliers."""
    values = samples[samples != 0]
    if values.dtype.kind == "f":
        values = values[np.abs(values) < np.float32(_NO_DATA)]
    if not values.size:
        return 0, 0
    skipped = int(np.ceil(_OUTLIERS * values.size)) if values.size >= 16 else 0
    values.partition([skipped, -1 - skipped])
    return float(values[skipped]), float(values[-1 - skipped])
