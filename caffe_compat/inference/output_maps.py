"""Laying a network's output over its input, at whatever stride and offset it has."""

from dataclasses import dataclass

import cv2
import numpy as np

from caffe_compat.media import Array, Map
from caffe_compat.media.images import resize
from caffe_compat.schema.signature import Placement

Size = tuple[int, ...]  # height and width


@dataclass(frozen=True)
class OutputMaps:
    """The (C, h, w) `values` of a blob, for an input of `input_size`."""

    values: Array
    input_size: Size
    placement: Placement

    @property
    def resolution(self) -> Size:
        """How many of its pixels lie along the input's height and width."""
        axes = zip(self.input_size, self.placement, strict=True)
        return tuple(max(1, round(side / stride)) for side, (stride, _) in axes)

    def resized(self, plane: Map, height: int, width: int, nearest: bool = False) -> Map:
        """An (h, w) plane of the values or made from them, over the input resized to `height` and `width`."""
        if self.placement != _stretched(plane.shape, self.input_size):
            for axis in (1, 0):
                stride, offset = self.placement[axis]
                places = (np.arange(self.input_size[axis]) - offset) / stride
                plane = _sampled(plane, np.floor(places + 0.5) if nearest else places, axis)
        if nearest:
            return np.asarray(cv2.resize(plane, (width, height), interpolation=cv2.INTER_NEAREST_EXACT), np.float32)
        return resize(plane, height, width)


def place(size: Size, input_size: Size, known: Placement | None, is_resized: bool = False) -> Placement | None:
    """Where a blob of `size` lies, or None if it does not cover the input.

    `known` is what the layers tell. Without it, a blob that `is_resized` from a map may have any size.
    """
    if known is None:
        if not min(size) or (max(size) == 1 and max(input_size) > 1):  # a single value for a picture is no map
            return None
        return _stretched(size, input_size) if is_resized or _has_whole_stride(size, input_size) else None
    if size == input_size and all(stride == 1 for stride, _ in known):
        return _stretched(size, input_size)  # the network's own result, whichever way it crops
    for count, side, (stride, offset) in zip(size, input_size, known, strict=True):
        start = offset + 0.5 - stride / 2
        uncovered = max(start, 0) + max(side - start - stride * count, 0)
        if not count or uncovered > 2 * max(stride, 1):
            return None
    return known


def _has_whole_stride(size: Size, input_size: Size) -> bool:
    """Whether one stride, with rounding up or down, gives both sides."""
    sides = list(zip(size, input_size, strict=True))
    stride = max(side // (count + 1) + 1 for count, side in sides)  # the least that reaches both far ends
    nearly_same = all(abs(count - side) <= 2 for count, side in sides)
    return nearly_same or all((count - 1) * stride < side for count, side in sides)


def _stretched(size: Size, input_size: Size) -> Placement:
    """With the blob's edges on the input's."""
    return tuple((side / count, (side / count - 1) / 2) for count, side in zip(size, input_size, strict=True))


def _sampled(plane: Map, places: Array, axis: int) -> Map:
    """Linear interpolation along one axis. The ends are repeated."""
    places = places.clip(0, plane.shape[axis] - 1)
    before, after = (plane.take(whole(places).astype(np.intp), axis) for whole in (np.floor, np.ceil))
    after -= before
    after *= np.expand_dims((places % 1).astype(np.float32), 1 - axis)
    after += before
    return after
