"""Boundary maps from pictures and video."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import cv2
import numpy as np

from caffe_compat.backends.base import Precision
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import PathLike
from caffe_compat.inference.frame_model import FrameModel
from caffe_compat.inference.lines import SCRIBBLE_SIDE
from caffe_compat.inference.network import Maps, UnsuitableModel
from caffe_compat.inference.output_maps import Size
from caffe_compat.inference.shots import Shot
from caffe_compat.media import Flow, Map, Picture
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.images import ImageLike, resize, to_bytes
from caffe_compat.media.pictures import overlay_map
from caffe_compat.models import ModelSource

if TYPE_CHECKING:
    from caffe_compat.inference.lines.drawing import Drawing

Style = Literal["soft", "lines", "scribble"]


class Detector(FrameModel):
    """Finds boundaries: `detector(image)` is float32 (H, W) in [0, 1]. A motion model also takes the next frame.

    One instance may be used from several threads, and in the workers of a pool or a DataLoader. A forked worker uses
    the parent's copy, with PyTorch on one thread; a GPU needs the `spawn` method. A pickle holds the files' paths and
    not the weights, so the copy refuses files that have changed.

    Args:
        model: A built-in name, a prototxt or an ONNX file.
        weights: A file of weights. Default: a built-in model's own.
        device: "cpu", "cuda" or "cuda:N". Default: a GPU if there is one.
        precision: "exact" or "fast".
        style: "soft" is the grey map. "lines" are one pixel wide and a "scribble" is bold; both hold 0 and 1.
        scales: The maps at these multiples of the resolution are averaged.
        nms: Thin a soft map by non-maximum suppression.
        threshold: Cut a soft map into 0 and 1 here. In the other styles, keep the lines that reach it; by default it
            follows the map's brightness.
        channel: One channel of a blob that has several.
        sigmoid: The blob holds logits. Without this, a blob that is no probability comes as it is.
        options: Those of `FrameModel`, such as `resolution`, `blob` and `preprocessing`.

    Raises:
        CaffeCompatError: A file cannot be read, the weights do not fit, or the model gives no map of the picture.
    """

    def __init__(
        self,
        model: PathLike | ModelSource = "edges",
        weights: PathLike | None = None,
        device: str | None = None,
        precision: Precision = "exact",
        *,
        style: Style = "soft",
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
        if style not in get_args(Style):
            raise CaffeCompatError(f"the style is one of {listing(get_args(Style))}, not {style!r}")
        super().__init__(model, weights, device, precision, **options)
        self.scales, self.nms, self.threshold = tuple(scales), nms, threshold
        self.style, self.channel, self.sigmoid = style, channel, sigmoid
        info = self.network.info
        if style == "scribble":  # its strokes grow with the picture, so a finer map's detail would run together
            info.max_resolution = min(info.max_resolution or SCRIBBLE_SIDE, SCRIBBLE_SIDE)
        if self.scales != (1,) and info.height:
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

    def trace(
        self,
        image: ImageLike,
        next_frame: ImageLike | None = None,
        previous_frame: ImageLike | None = None,
        *,
        flow: Flow | PathLike | None = None,
    ) -> Drawing:
        """Like a call, but gives the lines, or in that style the scribble, as a `Drawing` with `paths` and `svg()`."""
        return self._drawing(*self._inputs_of_images(image, next_frame, previous_frame, flow))

    def trace_shot(self, shot: Shot) -> Drawing:
        """`trace` for a frame of a clip. Errors name the frame."""
        return self._on_shot(self._drawing, shot)

    def _result(self, pair: FramePair, maps: Maps) -> Map:
        if self.style != "soft":
            return self._drawing(pair, maps).pixels()
        boundaries, finest = self._averaged(pair, maps, pair.image.shape[:2])
        if self.nms:
            self.check_range(boundaries)
            boundaries = _ridges(boundaries, finest)
        if self.threshold is not None:
            # Suppressed pixels stay out even at a threshold of 0.
            boundaries = ((boundaries >= self.threshold) & (boundaries > 0)).astype(np.float32)
        return boundaries

    def _drawing(self, pair: FramePair, maps: Maps) -> Drawing:
        from caffe_compat.inference.lines.tracing import trace_lines, trace_scribble  # numba is slow to import

        boundaries, _ = self._averaged(pair, maps)
        self.check_range(boundaries)
        trace = trace_scribble if self.style == "scribble" else trace_lines
        return trace(boundaries, pair.image.shape[:2], self.threshold)

    def _averaged(self, pair: FramePair, maps: Maps, size: Size | None = None) -> tuple[Map, Size]:
        """The mean map of all scales, and the finest resolution among them, which is also the default `size`."""
        largest, *others = sorted(self.scales, reverse=True)
        total, finest = self.network.map(pair, maps, self.channel, self.sigmoid, largest)
        total = resize(total, *(size or finest))
        for scale in others:
            total = total + resize(self.network.map(pair, maps, self.channel, self.sigmoid, scale)[0], *total.shape)
        return total / np.float32(len(self.scales)) if others else total, finest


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
