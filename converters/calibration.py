"""The sample inputs that `fast` precision is calibrated and checked on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from caffe_compat.schema.signature import Blobs, Signature

Picture = NDArray[np.uint8]


@dataclass(frozen=True)
class Calibration:
    """How pictures become a network's inputs."""

    # Gives a batch of one for a frame and the next, both RGB.
    prepare: Callable[[Signature, Picture, Picture], Blobs]
    # Tells this preparation from any other for the same model, for the cache.
    key: str = ""
