"""`caffe.coord_map`: how the pixels of two tops relate, with which fully convolutional networks are written."""

from typing import Any, NamedTuple

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.pycaffe.net_spec import Function, Top, layer_message, layers
from caffe_compat.schema.geometry import read_window

_PIXEL_BY_PIXEL = {
    *("AbsVal", "BatchNorm", "Bias", "BNLL", "Concat", "Dropout", "Eltwise", "ELU", "Exp", "Log", "LRN", "MVN"),
    *("Power", "PReLU", "ReLU", "Scale", "Sigmoid", "Softmax", "Split", "TanH", "Threshold"),
}


class UnrelatedTopsError(CaffeCompatError, RuntimeError):
    """BVLC's function raises a RuntimeError."""


class CropError(CaffeCompatError, AssertionError):
    """BVLC's function raises an AssertionError."""


class CoordinateMap(NamedTuple):
    """Position x is `scale * x + shift` on the other side. Arrays have a value for each axis after `axis`, or one."""

    axis: int | None = None
    scale: Any = 1
    shift: Any = 0

    def then(self, other: CoordinateMap) -> CoordinateMap:
        if None not in (self.axis, other.axis) and self.axis != other.axis:
            raise UnrelatedTopsError(f"the layers' spatial axes begin after both {self.axis} and {other.axis}")
        axis = other.axis if self.axis is None else self.axis
        return CoordinateMap(axis, other.scale * self.scale, other.scale * self.shift + other.shift)

    def inverse(self) -> CoordinateMap:
        return CoordinateMap(self.axis, 1 / self.scale, -self.shift / self.scale)


def coord_map_from_to(top_from: Top, top_to: Top) -> CoordinateMap:
    """Gives (axis, scale, shift): position x of `top_from` lies at `scale * x + shift` of `top_to`."""
    from_ancestors = _maps_from_ancestors(top_from)
    for ancestor, onward in _maps_from_ancestors(top_to).items():
        if ancestor in from_ancestors:
            return from_ancestors[ancestor].inverse().then(onward)
    raise UnrelatedTopsError("the two tops have no common ancestor through layers that keep the pixels' places")


def _maps_from_ancestors(top: Top) -> dict[Top, CoordinateMap]:
    """From each top that `top` is made from, the nearest first."""
    maps, queue = {top: CoordinateMap()}, [top]
    for later in queue:
        function = later.fn
        if (through := _layer_map(function)) is None:
            continue
        bottoms = function.inputs[:1] if function.type_name in ("Crop", "Scale", "Bias") else function.inputs
        for bottom in bottoms:
            if bottom not in maps:
                maps[bottom] = through.then(maps[later])
                queue.append(bottom)
    return maps


def _layer_map(function: Function) -> CoordinateMap | None:
    """From a layer's bottom to its top, if its pixels have places."""
    kind = function.type_name
    layer = layer_message(kind, kind, (), (), function.params)
    if kind in _PIXEL_BY_PIXEL:
        return CoordinateMap() if layer.concat_param.axis in (0, 1) else None
    if kind == "Crop":
        return CoordinateMap(layer.crop_param.axis - 1, 1, -np.array(layer.crop_param.offset or [0], int))
    if kind not in ("Convolution", "Deconvolution", "Im2col", "Pooling") or layer.pooling_param.global_pooling:
        return None
    settings = layer.pooling_param if kind == "Pooling" else layer.convolution_param
    given = [(field.name, value) for field, value in settings.ListFields() if not field.message_type]
    axes = max((2 if name.endswith(("_h", "_w")) else np.size(value) for name, value in given), default=1)
    window = read_window(settings, axes)
    to_bottom = CoordinateMap(
        layer.convolution_param.axis, np.array(window.stride), (np.array(window.extent) - 1) / 2 - window.before
    )
    return to_bottom if kind == "Deconvolution" else to_bottom.inverse()


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer whose offsets align `top_from` with `top_to`."""
    axis, scale, shift = coord_map_from_to(top_from, top_to)
    offsets = -np.atleast_1d(shift)
    if not np.allclose(scale, 1):
        raise CropError(f"cannot align a blob of stride {np.max(scale):g} with one of 1")
    if offsets.min() < 0 or (offsets != offsets.round()).any():
        raise CropError(f"aligning needs the offset {offsets}, which is not whole pixels from 0 up")
    whole = offsets.astype(int).tolist()
    cropped: Top = layers.Crop(
        top_from, top_to, axis=(axis or 1) + 1, offset=whole[:1] if len(set(whole)) == 1 else whole
    )
    return cropped
