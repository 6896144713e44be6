"""Pooling with Caffe's sizes and divisors, and spatial pyramids."""

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, require_pictures, require_positive, show_shape
from caffe_compat.layers.registry import register_layer
from caffe_compat.schema.geometry import Window, end_pads, read_window
from caffe_compat.schema.messages import enum_name


@register_layer("Pooling")
class Pooling(Layer):
    """The second top of MAX holds each maximum's place in its map, as row * width + column.

    Caffe rounds the number of windows up, and drops a last one that starts in the padding. That equals rounding down
    after padding the far ends by `ends`, which holds at every size and so can be exported.
    """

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
        self.window = window = read_window(settings, default_kernel=int(self.whole))
        if self.whole and (any(window.pad) or window.stride != (1, 1)):
            raise CaffeCompatError("global_pooling needs pad 0 and stride 1")
        if any(pad >= kernel for pad, kernel in zip(window.pad, window.kernel, strict=True)):
            raise CaffeCompatError(f"pad ({show_shape(window.pad)}) must be below kernel_size")
        if any(window.pad) and self.method == "STOCHASTIC":
            raise CaffeCompatError("pool: STOCHASTIC takes no pad")
        self.ends = end_pads(window, self.ceil)
        self.overhangs = self.ends != window.pad
        # Otherwise torch refuses the padding, or runtimes disagree on the last window.
        self.is_plain = all(
            2 * pad <= kernel and (not self.ceil or pad + stride <= kernel)
            for kernel, stride, pad in zip(window.kernel, window.stride, window.pad, strict=True)
        )

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        (shape,) = bottoms
        require_pictures(shape)
        size = (1, 1) if self.whole else self.window.positions(shape[2:], self.ends)
        if min(size) < 1:
            raise CaffeCompatError(f"the kernel {show_shape(self.window.kernel)} does not fit {show_shape(shape)}")
        return [(*shape[:2], *size)] * len(self.spec.top)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        require_pictures(x.shape)
        if self.method == "AVE":
            return self._average(x)
        if self.method == "STOCHASTIC":
            return self._stochastic(x)
        if not self.masked:
            return self._maximum(x)
        y, places = self._maximum_with_places(x)
        return y, places.float()

    def _padded(self, x: Tensor, value: float) -> Tensor:
        (top, left), (bottom, right) = self.window.pad, self.ends
        return functional.pad(x, (left, right, top, bottom), value=value)

    def _maximum(self, x: Tensor) -> Tensor:
        window = self.window
        if self.whole:
            needs_winner = x.requires_grad and not torch.compiler.is_exporting()  # amax splits a tie's gradient
            return self._maximum_with_places(x)[0] if needs_winner else x.amax((2, 3), keepdim=True)
        if self.is_plain:
            return functional.max_pool2d(x, window.kernel, window.stride, window.pad, ceil_mode=self.overhangs)
        return functional.max_pool2d(self._padded(x, torch.finfo(x.dtype).min), window.kernel, window.stride)

    def _maximum_with_places(self, x: Tensor) -> tuple[Tensor, Tensor]:
        window, lowest = self.window, torch.finfo(x.dtype).min
        if self.whole:
            y, places = x.flatten(2).max(2)
            return y[..., None, None], places[..., None, None]
        if self.is_plain:
            return functional.max_pool2d_with_indices(
                x, window.kernel, window.stride, window.pad, ceil_mode=self.overhangs
            )
        padded = self._padded(x, lowest)
        y, places = functional.max_pool2d_with_indices(padded, window.kernel, window.stride)
        rows = places // padded.shape[3]
        places = (rows - window.pad[0]) * x.shape[3] + places - rows * padded.shape[3] - window.pad[1]
        return y, torch.where(y == lowest, -1, places)

    def _average(self, x: Tensor) -> Tensor:
        """The divisor counts the padding, but not what overhangs it."""
        window = self.window
        if self.whole:
            return x.mean((2, 3), keepdim=True)
        if self.is_plain and not (self.overhangs and any(window.pad) and torch.compiler.is_exporting()):
            return functional.avg_pool2d(x, window.kernel, window.stride, window.pad, self.overhangs, any(window.pad))
        y = functional.avg_pool2d(self._padded(x, 0), window.kernel, window.stride)
        rows, columns = (_corrections(window, axis, x, y) for axis in (0, 1))
        return y * (rows[:, None] * columns).to(y.dtype)

    def _stochastic(self, x: Tensor) -> Tensor:
        """Picks a value with a chance in proportion to it; at test time, what that gives on average."""
        if not self.training:
            mean = self._average(x)
            return self._average(x.square()) / torch.where(mean > 0, mean, torch.inf)
        # Of values divided by exponential noise, each is the largest with just that chance.
        places = self._maximum_with_places(x.detach() / torch.empty_like(x).exponential_())[1]
        return x.flatten(2).gather(2, places.flatten(2).clamp(min=0)).reshape(places.shape)


def _corrections(window: Window, axis: int, x: Tensor, y: Tensor) -> Tensor:
    """For each window along an axis, the kernel's length over the part of it that does not overhang."""
    starts = torch.arange(y.shape[2 + axis], device=x.device) * window.stride[axis]
    return window.kernel[axis] / (x.shape[2 + axis] + 2 * window.pad[axis] - starts).clamp(1, window.kernel[axis])


@register_layer("SPP")
class SPP(Layer):
    """Pools each map into 1, 2x2, 4x4 and so on bins, whatever its size."""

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
