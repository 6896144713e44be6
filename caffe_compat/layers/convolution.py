"""Convolution, Deconvolution and Im2col, over any number of spatial axes."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.graph.ops.convolution import fitted
from caffe_compat.layers import cpu_convolution
from caffe_compat.layers.base import Layer, Offer, require_positive
from caffe_compat.layers.fillers import bilinear_kernel
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.geometry import Grids, Window, grids_through, read_window
from caffe_compat.schema.messages import Message
from caffe_compat.schema.shapes import Shape, canonical_axis, require_channels


def patches(x: Tensor, window: Window) -> Tensor:
    """(N, C, *size) as (N, C, kernel places, *output size): what each place of the kernel sees."""
    size = window.positions(x.shape[2:])
    x = functional.pad(x, [pad for pad in reversed(window.before) for _ in range(2)])
    seen = []
    for place in itertools.product(*map(range, window.kernel)):
        axes = zip(place, window.dilation, window.stride, size, strict=True)
        cut = [slice(at * gap, at * gap + (count - 1) * stride + 1, stride) for at, gap, stride, count in axes]
        seen.append(x[:, :, *cut])
    return torch.stack(seen, 2)


class Windowed(Layer):
    """Axes before `axis` are the batch, and those after it are spatial."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.convolution_param
        self.axis = canonical_axis(settings.axis, len(bottoms[0]))
        self.window = read_window(settings, len(bottoms[0]) - self.axis - 1)
        self.channels = bottoms[0][self.axis]
        self.outputs = self.channels * math.prod(self.window.kernel)

    def output_size(self, size: Shape) -> Shape:
        return self.window.positions(size)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        tops = []
        for shape in bottoms:
            require_channels(shape, self.channels, self.axis)
            size = shape[self.axis + 1 :]
            size = self.output_size(size) if len(size) == len(self.window.kernel) else (0,)
            tops.append((*shape[: self.axis], self.outputs, *fitted(self.window, shape, size)))
        return tops

    def slide(self, batch: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(self._any_batch, bottoms))

    def _any_batch(self, x: Tensor) -> Tensor:
        if x.ndim != self.axis + 1 + len(self.window.kernel):  # torch would take it for a picture without a batch
            self.top_shapes(tuple(x.shape))
        if self.axis == 1:
            return self.slide(x)
        y = self.slide(x.reshape(-1, *x.shape[self.axis :]))
        return y.reshape(*x.shape[: self.axis], *y.shape[1:])


@built_in("Im2col")
class Im2col(Windowed):
    def top_grids(self, bottoms: Sequence[tuple[Shape, Grids]], top: Shape) -> Grids:
        planar = len(self.window.kernel) == 2
        return grids_through(bottoms[0][1], [self.window.reach(axis) for axis in (0, 1)]) if planar else None

    def slide(self, batch: Tensor) -> Tensor:
        return patches(batch, self.window).flatten(1, 2)


@built_in("Convolution")
class Convolution(Windowed):
    """Any number of spatial axes, with groups and dilation. The kernel must fit its padded bottom.

    Each bottom goes through the same filters to its own top. Unless it is NxCxHxW, the layer is traced for ONNX.
    """

    has_filters = True
    bottoms = tops = (1, None)
    by_rank: tuple[Callable[..., Tensor], ...] = (functional.conv1d, functional.conv2d, functional.conv3d)

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        settings = self.spec.convolution_param
        if settings.filter_per_channel:
            settings.num_output = settings.group = self.channels
            settings.ClearField("filter_per_channel")
        require_positive(settings, "num_output", "group")
        self.outputs, self.groups = settings.num_output, settings.group
        self.apply_op: Callable[..., Value] = apply
        self.declared_size = bottoms[0][self.axis + 1 :]
        axes = zip(self.declared_size, self.window.extent, self.window.before, self.window.stride, strict=True)
        short = [(extent - length - 2 * pad, stride) for length, extent, pad, stride in axes]
        self.overhang = tuple(by if 0 < by < stride else 0 for by, stride in short)
        if self.channels % self.groups or self.outputs % self.groups:
            counts = f"num_output ({self.outputs}) and the input channels ({self.channels})"
            raise CaffeCompatError(f"{counts} must be multiples of group ({self.groups})")
        self.add_blob((*self.filter_counts(), *self.window.kernel), settings.weight_filler)
        if settings.bias_term:
            self.add_blob((self.outputs,), settings.bias_filler)

    def filter_counts(self) -> Shape:
        return self.outputs, self.channels // self.groups

    def lowers(self) -> bool:
        return self.axis == 1 and len(self.window.kernel) == 2

    def tune_for_cpu_training(self, offer: Offer) -> None:
        if torch.backends.mkldnn.is_available():
            self.apply_op = partial(cpu_convolution.apply, offer=offer)

    def as_bvlc(self, spec: Message, bottoms: Sequence[Shape]) -> list[Message]:
        if spec.convolution_param.weight_filler.type == "legacy_bilinear":  # the weights replace it anyway
            spec.convolution_param.weight_filler.type = "bilinear"
        return [spec]

    def forward(self, *bottoms: Value) -> tuple[Value, ...]:
        if not self.lowers():
            return super().forward(*bottoms)
        weight, bias = self.blobs[0], (*self.blobs, None)[1]
        return tuple(self.filter(x, weight, bias) for x in bottoms)

    def filter(self, x: Value, weight: Tensor, bias: Tensor | None) -> Value:
        return self.apply_op(ops.Conv(weight, bias, self.window, self.groups), self._at_least_kernel_sized(x))

    def absorbs(self, following: Sequence[Layer]) -> int:
        """Stored statistics and their Scale go into the filters, which are far smaller than the blob."""
        if not (self.has_filters and self.lowers() and following[0].gain_and_shift()):
            return 0
        return 1 + (len(following) > 1 and following[1].scales_channels() == self.outputs)

    def forward_with(self, following: Sequence[Layer], x: Tensor) -> Tensor:
        gain, shift = cast(tuple[Tensor, Tensor], following[0].gain_and_shift())
        weight, bias = (*self.blobs, 0)[:2]
        scale, offset = (*following[1].blobs, 0)[:2] if len(following) > 1 else (1, 0)
        folded = weight * (gain * scale)[:, None, None, None]
        return cast(Tensor, self.filter(x, folded, (bias * gain + shift) * scale + offset))

    def _at_least_kernel_sized(self, x: Value) -> Value:
        """Caffe's division rounds towards 0, so a kernel that overhangs by less than its stride still has one place."""
        if not any(self.overhang) or tuple(x.shape[2:]) != self.declared_size:
            return x
        size = tuple(length + extra for length, extra in zip(self.declared_size, self.overhang, strict=True))
        return apply(ops.Reshape(size, 2, 4), apply(ops.Pad((0, 0), self.overhang), x))  # holds a graph to this size

    def slide(self, batch: Tensor) -> Tensor:
        window = self.window
        if not 1 <= len(window.kernel) <= 3:
            return self.slide_in_any_rank(batch, *self.blobs)
        return self.by_rank[len(window.kernel) - 1](
            batch,
            *self.blobs,
            stride=window.stride,
            padding=window.before,
            dilation=window.dilation,
            groups=self.groups,
        )

    def slide_in_any_rank(self, batch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """torch has kernels for one to three axes. Other ranks are a 1x1 convolution of the patches."""
        columns = patches(batch, self.window).flatten(1, 2)
        flat = columns.reshape(*columns.shape[:2], -1)
        y = functional.conv1d(flat, weight.reshape(self.outputs, -1, 1), bias, groups=self.groups)
        return y.reshape(*y.shape[:2], *columns.shape[2:])


@built_in("Deconvolution")
class Deconvolution(Convolution):
    has_filters = False  # its first blob has a row for each input
    by_rank = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)

    def filter_counts(self) -> Shape:
        return self.channels, self.outputs // self.groups

    def output_size(self, size: Shape) -> Shape:
        return self.window.covered(size)

    def replace_frozen_zeros(self) -> bool:
        """They would block all learning. HED and FCN count on a script to make them bilinear."""
        filters = self.blobs[0].detach()
        if filters.ndim != 4 or filters.shape[2] != filters.shape[3] or self.outputs != self.channels:
            raise CaffeCompatError(
                "its weights are all zero and frozen, so nothing can be learned through it; "
                "give it a weight_filler, or an lr_mult above 0"
            )
        for channel in range(self.channels):
            filters[channel, channel % filters.shape[1]] = bilinear_kernel(filters.shape[3])
        return True

    def filter(self, x: Value, weight: Tensor, bias: Tensor | None) -> Value:
        unpadded = replace(self.window, before=(0, 0), after=(0, 0))
        y = self.apply_op(ops.Deconv(weight, bias, unpadded, self.groups), x)
        return y if unpadded == self.window else apply(ops.Trim(self.window.before, self.window.after), y)

    def slide_in_any_rank(self, batch: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """A convolution with the mirrored kernel, over the input spread out by the stride."""
        window, spatial = self.window, tuple(range(2, batch.ndim))
        size = [(length - 1) * stride + 1 for length, stride in zip(batch.shape[2:], window.stride, strict=True)]
        spread = batch.new_zeros(*batch.shape[:2], *size)
        spread[:, :, *(slice(None, None, stride) for stride in window.stride)] = batch
        margins = tuple(extent - 1 - pad for extent, pad in zip(window.extent, window.before, strict=True))
        columns = patches(spread, Window(window.kernel, (1,) * len(size), margins, margins, window.dilation)).flatten(
            1, 2
        )
        mirrored = weight.flip(spatial).unflatten(0, (self.groups, -1)).transpose(1, 2).reshape(self.outputs, -1, 1)
        y = functional.conv1d(columns.reshape(*columns.shape[:2], -1), mirrored, bias, groups=self.groups)
        return y.reshape(*y.shape[:2], *columns.shape[2:])
