"""Boundary maps from pictures and video."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from caffe_compat.backends.base import Precision
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike
from caffe_compat.inference.frame_model import FrameModel
from caffe_compat.inference.network import Maps, UnsuitableModel
from caffe_compat.inference.output_maps import Size
from caffe_compat.inference.preprocessing import check_size
from caffe_compat.media import Map, Picture
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.images import resize, to_bytes
from caffe_compat.media.pictures import overlay_map
from caffe_compat.models import ModelSource


class Detector(FrameModel):
    """`detector(image)` is float32 (H, W) in [0, 1]; a motion model also takes the next frame.

    The maps at all `scales` are averaged, then thinned if `nms`, then cut into 0 and 1 at `threshold`. A `blob` that is
    no probability comes as it is unless `sigmoid`; `channel` picks one of several.
    Further `options` are those of `FrameModel`.
    """

    def __init__(
        self,
        model: PathLike | ModelSource = "edges",
        weights: PathLike | None = None,
        device: str | None = None,
        precision: Precision = "exact",
        *,
        scales: Sequence[float] = (1,),
        nms: bool = False,
        threshold: float | None = None,
        channel: int | None = None,
        sigmoid: bool = False,
        **options: Any,
    ) -> None:
        if not len(scales) or not all(0 < scale < math.inf for scale in scales):
            raise CaffeCompatError(f"scales must be numbers above 0, such as 0.5,1,1.5, not {list(scales)}")
        if threshold is not None and not 0 <= threshold <= 1:
            raise CaffeCompatError(f"the threshold must lie between 0 and 1, not {threshold:g}")
        super().__init__(model, weights, device, precision, **options)
        self.scales, self.nms, self.threshold = tuple(scales), nms, threshold
        self.channel, self.sigmoid = channel, sigmoid
        if self.scales != (1,) and (info := self.network.info).height:
            raise CaffeCompatError(
                f"{self.network.origin} runs at {info.width}x{info.height}, so it has no other scales"
            )

    def picture(self, boundaries: Map, over: Picture | None = None, invert: bool = False) -> Picture:
        """A result in 8 bits: bright on black, or inverted, or painted `over` its frame."""
        self.check_range(boundaries)
        if over is not None:
            return overlay_map(over, boundaries)
        return 255 - to_bytes(boundaries) if invert else to_bytes(boundaries)

    def check_range(self, boundaries: Map) -> None:
        lowest, highest = boundaries.min(), boundaries.max()
        if lowest < -1e-3 or highest > 1 + 1e-3:
            raise UnsuitableModel(
                f"{self.network.origin}: {self.network.output!r} runs from {lowest:.3g} to {highest:.3g}, so it is no "
                "probability: add --sigmoid if it holds logits, or write its plain values with --format npy"
            )

    def _result(self, pair: FramePair, maps: Maps) -> Map:
        boundaries, finest = self._at_scale(pair, maps, self.scales[0])
        for scale in self.scales[1:]:
            more, resolution = self._at_scale(pair, maps, scale)
            boundaries, finest = boundaries + more, max(finest, resolution)
        if len(self.scales) > 1:
            boundaries /= len(self.scales)
        if self.nms:
            self.check_range(boundaries)
            boundaries = _ridges(boundaries, finest)
        if self.threshold is not None:
            # Suppressed pixels stay out even at a threshold of 0.
            boundaries = ((boundaries >= self.threshold) & (boundaries > 0)).astype(np.float32)
        return boundaries

    def _at_scale(self, pair: FramePair, maps: Maps, scale: float) -> tuple[Map, Size]:
        height, width = pair.image.shape[:2]
        size = max(1, round(height * scale)), max(1, round(width * scale))
        check_size(*size)
        boundaries, resolution = self.network.map(pair.resized(*size), maps, self.channel, self.sigmoid)
        return resize(boundaries, height, width), resolution


def _ridges(boundaries: Map, resolution: Size) -> Map:
    """Non-maximum suppression of a map that has the detail of `resolution`.

    An enlarged ridge is too flat to suppress, so it is found at that resolution and drawn as its centre line.
    """
    from caffe_compat.evaluation.suppression import suppress  # numba is slow to import
    from caffe_compat.evaluation.thinning import thin

    height, width = boundaries.shape
    rows, columns = min(resolution[0], height), min(resolution[1], width)
    if (rows, columns) == (height, width):
        return suppress(boundaries)
    ridges = (suppress(resize(boundaries, rows, columns)) > 0).astype(np.float32)
    # Below a half, so that pixels that touch at a corner stay joined.
    bands = cv2.resize(ridges, (width, height), interpolation=cv2.INTER_LINEAR) > 0.35
    return np.where(thin(bands), boundaries, np.float32(0))
