"""Pictures, video, flow and the network inputs made from them. Nothing here imports torch.

Arrays are laid out alike throughout: see `Picture`, `Map`, `Flow` and `Labels`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Picture = NDArray[np.uint8]  # (H, W, 3), RGB
Map = NDArray[np.float32]  # (H, W)
Flow = NDArray[np.float32]  # (H, W, 2), x then y, in pixels; NaN where unknown
Labels = NDArray[np.int32]  # (H, W)
Array = NDArray[Any]

MAX_PIXELS = 250_000_000
UNKNOWN_FLOW = 1e9  # Middlebury's files mark unknown flow with larger values


def size_text(array: Array) -> str:
    """Width by height, as people write it."""
    return f"{array.shape[1]}x{array.shape[0]}"
