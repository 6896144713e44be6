"""The blur that Dollár's edge detector and its suppression use."""

from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray


def triangle_blur(image: NDArray[np.float32], radius: int) -> NDArray[np.float32]:
    """An (H, W) or (H, W, C) picture under a separable triangle filter, mirrored at the border."""
    taps = ((radius + 1 - np.abs(np.arange(-radius, radius + 1))) / (radius + 1) ** 2).astype(np.float32)
    return cast(
        NDArray[np.float32], cv2.sepFilter2D(image, -1, taps, taps, borderType=cv2.BORDER_REFLECT).reshape(image.shape)
    )
