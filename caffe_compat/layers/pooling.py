"""Pooling with Caffe's sizes and divisors, and spatial pyramids."""

import logging
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import Layer, require_positive, stock_layer
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply, as_tuple
from caffe_compat.schema.geometry import Grids, Window, grids_through, read_window
from caffe_compat.schema.messages import Message, describe, enum_name, pb
from caffe_compat.schema.shapes import Shape, require_pictures, show_shape

logger = logging.getLogger(__name__)

_FLOAT = torch.finfo(torch.float32)


@built_in("Pooling")
class Pooling(Layer):
    """The second top of MAX holds each maximum's place in its map, as row * width + column.

    A blob of NxCxDxHxW is pooled over its rows and columns, and then in depth.

    The methods are MAX, AVE and STOCHASTIC. Sizes round up, or down with `round_mode: FLOOR` or `ceil_mode: false`.
    """

    preserves = "values"
    tops = (1, 2)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.pooling_param
        self.method, self.masked = enum_name(settings, "pool"), len(self.spec.top) == 2
        self.whole: bool = settings.global_pooling
        self.ceil = settings.ceil_mode and enum_name(settings, "round_mode") == "CEIL"
        if self.masked and self.method != "MAX":
            raise CaffeCompatError("only pool: MAX has a second top, the mask")
        if self.whole and any(map(settings.HasField, ("kernel_size", "kernel_h", "kernel_w"))):
            raise CaffeCompatError("global_pooling takes no kernel size")
        self.channels = bottoms[0][1] if len(bottoms[0]) == 5 else None
        if self.channels and (self.masked or self.method == "STOCHASTIC"):
            raise CaffeCompatError("pooling over three axes is MAX or AVE, with no mask")
        window = read_window(_with_lists(self.spec), 3 if self.channels else 2, default_kernel=int(self.whole))
        if self.whole and (any(window.before) or set(window.stride) != {1}):
            raise CaffeCompatError("global_pooling needs pad 0 and stride 1")
        if any(pad >= kernel for pad, kernel in zip(window.before, window.kernel, strict=True)):
            raise CaffeCompatError(f"pad ({show_shape(window.before)}) must be below kernel_size")
        if any(window.before) and self.method == "STOCHASTIC":
            raise CaffeCompatError("pool: STOCHASTIC takes no pad")
        self.window = window.rounding_up() if self.ceil else window

    def lowers(self) -> bool:
        return not (self.method == "STOCHASTIC" and self.training) and not (self.whole and self.masked)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if self.channels:
            return super().top_shapes(*bottoms)
        return ops.Pool("max", None if self.whole else self.window).shapes(*bottoms) * len(self.spec.top)

    def top_grids(self, bottoms: Sequence[tuple[Shape, Grids]], top: Shape) -> Grids:
        return None if self.whole else grids_through(bottoms[0][1], [self.window.reach(axis) for axis in (0, 1)])

    def forward(self, x: Value) -> Value:
        if self.channels:
            return self._pool_volume("max" if self.method == "MAX" else "mean", self.channels, x)
        if self.method != "STOCHASTIC":
            return self._pool("indices" if self.masked else "max" if self.method == "MAX" else "mean", x)
        if not self.training:  # what picking gives on average
            mean, squares = self._pool("mean", x), self._pool("mean", apply(ops.Power(2), x))
            return squares * apply(ops.Step(0), mean) / apply(ops.Clip(_FLOAT.tiny, None), mean)
        # Of values divided by exponential noise, each is the largest with a chance in proportion to it.
        places = self._pool("indices", x.detach() / torch.empty_like(x).exponential_())[1].long()
        return x.flatten(2).gather(2, places.flatten(2).clamp(min=0)).reshape(places.shape)

    def _pool_volume(self, kind: Literal["max", "mean"], channels: int, x: Value) -> Value:
        if x.ndim != 5 or x.shape[1] != channels:
            raise CaffeCompatError(f"needs a bottom of Nx{channels}xDxHxW, not {show_shape(x.shape)}")
        if self.whole:
            return apply(ops.Reduce(kind, (2, 3, 4)), x)
        axes = astuple(self.window)
        in_depth = Window(*((sizes[0], neutral) for sizes, neutral in zip(axes, (1, 1, 0, 0, 1), strict=True)))
        x = apply(ops.Reshape((channels,), 1, 2), x)  # so that an export does not take the channels to be free
        for window in (Window(*(sizes[1:] for sizes in axes)), in_depth):
            maps = self._pool(kind, apply(ops.Reshape((-1,), 1, 3), x), window)
            x = apply(ops.Transpose((0, 1, 3, 2, 4)), apply(ops.Reshape((channels, -1), 1, 2), maps))
        return x

    def _pool(self, kind: str, x: Value, window: Window | None = None) -> Value:
        window = window or self.window
        if self.whole and kind == "indices":
            return tuple(each[..., None, None].float() for each in x.flatten(2).max(2))
        if self.whole:
            return apply(ops.Pool("max" if kind == "max" else "mean", None), x)
        inner = replace(
            window, after=tuple(map(min, window.after, (kernel - 1 for kernel in window.kernel), strict=True))
        )
        tops = _pool_filled_windows(kind, inner, x)
        if inner == window:
            return tops
        # With a stride above the kernel, Caffe's last window may lie beyond the map.
        beyond = apply(ops.Pad((0, 0), window.after), x)
        sized = apply(ops.Pool("max", replace(window, after=(0, 0))), beyond)
        empty = (0.0,) if kind == "mean" else (_FLOAT.min, -1.0)
        padded = (apply(ops.Pad((0, 0), (1, 1), value), top) for top, value in zip(as_tuple(tops), empty, strict=False))
        cut = [apply(ops.Crop((0, 0)), top, sized) for top in padded]
        return cut if kind == "indices" else cut[0]

    def as_bvlc(self, spec: Message, bottoms: Sequence[Shape]) -> list[Message]:
        """Caffe 1.0 and OpenCV 4 know no `round_mode`, so ResNet's pooling becomes three layers."""
        window, name = self.window, spec.name
        for field in ("ceil_mode", "round_mode"):
            spec.pooling_param.ClearField(field)
        if self.ceil or set(window.stride) == {1}:
            return [spec]
        kernel, stride, pad = window.kernel[0], window.stride[0], window.before[0]
        square = all(len(set(sizes)) == 1 for sizes in (window.kernel, window.stride, window.before))
        if square and self.method == "MAX" and not self.masked and kernel == 2 * pad + 1 and stride <= pad + 1:
            dense, sparse = {"kernel_size": kernel - stride + 1, "pad": pad}, {"kernel_size": stride, "stride": stride}
            corner = {"axis": 2, "offset": [0]}
            return [
                stock_layer(f"{name}_dense", "Pooling", spec.bottom, pooling_param=dense),
                stock_layer(f"{name}_cut", "Crop", [f"{name}_dense", *spec.bottom], crop_param=corner),
                stock_layer(name, "Pooling", [f"{name}_cut"], spec.top, pooling_param=sparse),
            ]
        logger.warning("%s rounds down, which needs a BVLC Caffe later than 1.0; OpenCV 4 cannot", describe(spec))
        spec.pooling_param.round_mode = spec.pooling_param.FLOOR
        return [spec]


def _with_lists(spec: Message) -> Message:
    """The window's fields as a Convolution has them, where each may be a list."""
    window = pb.ConvolutionParameter()
    for field, value in spec.pooling_param.ListFields():
        if field.name in ("kernel_size", "stride", "pad"):
            getattr(window, field.name).append(value)
        elif field.name.endswith(("_h", "_w")):
            setattr(window, field.name, value)
    for field, values in spec.window_param.ListFields():
        getattr(window, field.name).extend(values)
    return window


def _pool_filled_windows(kind: str, window: Window, x: Value) -> Value:
    if kind != "mean":
        return apply(ops.Pool("max", window) if kind == "max" else ops.PoolWithIndices(window), x)
    if not any(window.before):
        return apply(ops.Pool("mean", window), x)
    if window.after == window.before:
        return apply(ops.Pool("padded mean", window), x)
    # Caffe's mean counts the pad that was asked for, but not the one from rounding up.
    overhang = tuple(after - before for before, after in zip(window.before, window.after, strict=True))
    padded = apply(ops.Pad(window.before, window.before), x)
    return apply(ops.Pool("mean", replace(window, before=(0, 0), after=overhang)), padded)


@built_in("SPP")
class SPP(Layer):
    """Pools each map into 1, 2x2, 4x4 and so on bins, whatever its size, by MAX or AVE."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.spp_param
        require_positive(settings, "pyramid_height")
        self.method = enum_name(settings, "pool")
        if self.method == "STOCHASTIC" or settings.pyramid_height > 16:
            raise CaffeCompatError("pool must be MAX or AVE, and pyramid_height at most 16")
        self.levels = [2**level for level in range(settings.pyramid_height)]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (shape,) = bottoms
        require_pictures(shape)
        for bins in self.levels:
            if any(before >= kernel for kernel, before, _ in (_bin(length, bins) for length in shape[2:])):
                raise CaffeCompatError(f"{show_shape(shape)} is too small for {bins}x{bins} bins; lower pyramid_height")
        return [(*shape[:2], 1, 1) if len(self.levels) == 1 else (shape[0], shape[1] * sum(n * n for n in self.levels))]

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_exporting():
            self.top_shapes(tuple(x.shape))
        pooled = [self._level(x, bins) for bins in self.levels]
        return pooled[0] if len(pooled) == 1 else torch.cat([level.flatten(1) for level in pooled], 1)

    def _level(self, x: Tensor, bins: int) -> Tensor:
        """The kernel depends on the size, which an ONNX pooling's cannot. So bins become axes, and are reduced."""
        (height, top, bottom), (width, left, right) = (_bin(length, bins) for length in x.shape[2:])
        x = functional.pad(x, (left, right, top, bottom), value=0 if self.method == "AVE" else torch.finfo(x.dtype).min)
        cells = x.reshape(*x.shape[:2], bins, height, bins, width)
        return cells.mean((3, 5)) if self.method == "AVE" else cells.max(5).values.max(3).values


def _bin(length: int, bins: int) -> tuple[int, int, int]:
    """A bin's length, and the padding before and after that makes the bins fit."""
    kernel = (length + bins - 1) // bins
    spare = kernel * bins - length
    return kernel, (spare + 1) // 2, spare // 2
