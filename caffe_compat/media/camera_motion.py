"""The part of a flow that the camera causes, and what is left without it."""

import cv2
import numpy as np

from caffe_compat.media import Array, Flow
from caffe_compat.media.flow import flow_length

_GRID = 24
_ROUNDS = 10
# In pixels. Differences far below this are taken for noise, and are not scaled up.
_NOISE = 0.5


def camera_flow(flow: Flow) -> Flow:
    """The affine flow that most of the frame follows. Its rim counts most, since subjects tend to be in the middle."""
    height, width = flow.shape[:2]
    places = (np.arange(_GRID) + 0.5) / _GRID
    samples = flow[np.ix_((places * height).astype(int), (places * width).astype(int))].reshape(-1, 2).astype(float)
    x, y = (each.ravel() for each in np.meshgrid(places - 0.5, places - 0.5))
    terms, trust = np.column_stack([x, y, np.ones_like(x)]), 0.15 + np.maximum(abs(x), abs(y))
    fit = np.vstack([np.zeros((2, 2)), np.median(samples[trust > 0.5], 0)])
    for _ in range(_ROUNDS):
        errors = np.linalg.norm(samples - terms @ fit, axis=1)
        weights = (trust / (1 + np.square(errors / (np.median(errors) + _NOISE / 10))))[:, None]
        fit = np.linalg.lstsq(terms * weights, samples * weights, rcond=None)[0]
    across, down = (((np.arange(side) + 0.5) / side - 0.5)[:, None] for side in (width, height))
    return np.asarray(np.add(across * fit[0] + fit[2], (down * fit[1])[:, None], dtype=np.float32))


def relative_flow(flow: Flow) -> Array:
    """(H, W, 3) int8: the flow less the camera's, and its length. About 50 is as fast as the frame's fastest parts."""
    own = flow - camera_flow(flow)
    lengths = flow_length(own)
    scaled = cv2.merge([*cv2.split(own), lengths]) * np.float32(50 / (np.percentile(lengths[::4, ::4], 98) + _NOISE))
    return np.asarray(scaled.clip(-127, 127), np.int8)
