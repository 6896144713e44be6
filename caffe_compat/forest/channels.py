"""The maps that a forest looks at: (h, w, C) at half the picture's size, rounded up, with values from 0 to 1."""

import cv2
import numpy as np

from caffe_compat.jit import compiled
from caffe_compat.media import Array, Flow
from caffe_compat.media.blur import triangle_blur
from caffe_compat.media.flow import warp

ORIENTATIONS = 4

_LUV_LOWEST, _LUV_RANGE = np.array([[0, -70, -90], [100, 200, 200]], np.float32)
_FAINT_GRADIENT = 2.7  # in Luv units a pixel: gradients well above this count by their contrast with those nearby


def appearance_channels(image: Array) -> Array:
    """From float RGB, 0 to 255: Luv colour, then at two scales the gradient's length, whole and by direction."""
    full = _luv(_even(image))
    half = _halved(full)
    colors = (half - _LUV_LOWEST) / _LUV_RANGE
    return np.dstack([colors, _halved(_contrast(full)), _contrast(half)]).clip(0, 1)


def flow_channels(image: Array, neighbour: Array, flow: Flow) -> Array:
    """The flow to a neighbouring frame, its gradient whole and by direction, and two errors of warping along it.

    The flow is taken against its surroundings, so that panning changes nothing. Every map is squashed, so that a
    tenth of a pixel and a hundred pixels both show in 8 bits.
    """
    image, neighbour, flow = _even(image), _even(neighbour), _even(flow)
    half = _halved(flow)
    relative = half - cv2.blur(cv2.blur(half, (17, 17)), (17, 17))
    length, direction = _gradient(half)
    here, there = _luv(image), _luv(warp(neighbour, flow))
    change = there - here
    color_error = np.sqrt(cv2.transform(change**2, np.ones((1, 3))))
    gradient_error = _gradient(change)[0]
    errors = np.dstack([_squashed(_halved(color_error) / 8), _squashed(_halved(gradient_error) / 4)])
    displacement = 0.5 + 0.5 * np.sign(relative) * _squashed(np.abs(relative) / 4)
    return np.dstack([displacement, _by_direction(_squashed(length), direction), errors])


def _squashed(values: Array) -> Array:
    root = np.sqrt(values)
    return np.asarray(root / (1 + root))


def _even(image: Array) -> Array:
    height, width = image.shape[:2]
    return cv2.copyMakeBorder(np.ascontiguousarray(image), 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)


def _halved(image: Array) -> Array:
    rows = image[::2] + image[1::2]
    return np.asarray((rows[:, ::2] + rows[:, 1::2]) / 4)


def _luv(image: Array) -> Array:
    # Dollár's conversion applies no gamma, which keeps the contrast of highlights low and that of shadows high.
    return cv2.cvtColor(image / np.float32(255), cv2.COLOR_LRGB2Luv)


def _contrast(luv: Array) -> Array:
    length, direction = _gradient(luv)
    return _by_direction(length / (2 * (triangle_blur(length, 4) + _FAINT_GRADIENT)), direction)


def _gradient(image: Array) -> tuple[Array, Array]:
    """The length and the direction (0 to 2 pi) of the gradient in whichever channel changes most."""
    return cv2.cartToPolar(*_steepest(cv2.copyMakeBorder(image, 1, 1, 1, 1, cv2.BORDER_REPLICATE)))


@compiled
def _steepest(padded: Array) -> tuple[Array, Array]:
    height, width, channels = padded.shape
    along_x, along_y = np.zeros((height - 2, width - 2), np.float32), np.zeros((height - 2, width - 2), np.float32)
    for y in range(height - 2):
        for x in range(width - 2):
            best_x = best_y = np.float32(0)
            for channel in range(channels):
                dx = padded[y + 1, x + 2, channel] - padded[y + 1, x, channel]
                dy = padded[y + 2, x + 1, channel] - padded[y, x + 1, channel]
                if dx * dx + dy * dy > best_x * best_x + best_y * best_y:
                    best_x, best_y = dx, dy
            along_x[y, x], along_y[y, x] = best_x / 2, best_y / 2
    return along_x, along_y


@compiled
def _by_direction(length: Array, direction: Array) -> Array:
    """The length, then the same shared between the two nearest of the orientations."""
    height, width = length.shape
    maps = np.zeros((height, width, 1 + ORIENTATIONS), np.float32)
    for y in range(height):
        for x in range(width):
            place = direction[y, x] * (ORIENTATIONS / np.pi)
            below = int(place)
            maps[y, x, 0] = length[y, x]
            maps[y, x, 1 + below % ORIENTATIONS] = length[y, x] * (below + 1 - place)
            maps[y, x, 1 + (below + 1) % ORIENTATIONS] = length[y, x] * (place - below)
    return maps
