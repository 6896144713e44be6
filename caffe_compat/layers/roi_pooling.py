"""Pooling over regions of interest. The second bottom has a row of (image, left, top, right, bottom) for each."""

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer, require_positive
from caffe_compat.layers.boxes import add_constants, clamped, columns
from caffe_compat.layers.combining import concatenated
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.shaping import reshaped
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.shapes import Shape, require_channels, require_pictures, show_shape

_MOST_BINS = 1024


def _floor(x: Value) -> Value:
    return apply(ops.Rounding("floor"), x)


def _ceil(x: Value) -> Value:
    return apply(ops.Rounding("ceil"), x)


def _rounded(x: Value) -> Value:
    """A half goes away from zero, as in C."""
    return _floor(apply(ops.Relu(), x) + 0.5) - _floor(apply(ops.Relu(), x * -1) + 0.5)


class RegionPooling(GraphLayer):
    bottoms = (2, 2)
    # 0, 1, 2 and so on, for the edges of the bins.
    steps: Tensor

    def set_bins(self, rows: int, columns: int, scale: float) -> None:
        if max(rows, columns) > _MOST_BINS:
            raise CaffeCompatError(f"a region has at most {_MOST_BINS} bins on each axis")
        self.bins, self.scale = (rows, columns), scale
        add_constants(self, steps=torch.arange(max(rows, columns) + 1))

    def edges(self, near: Value, far: Value, bins: int) -> tuple[Value, Value]:
        """Along one axis, where each bin starts and stops, as (R, bins)."""
        raise NotImplementedError

    def divided(self, length: Value, bins: int) -> Value:
        """The `bins + 1` edges from 0 to `length`, rounded as the forks' floats are."""
        # The last bit may move an edge by a pixel. Runtimes divide by way of the reciprocal, so only a small exact
        # remainder is divided. They also fuse a product with the sum after it, which the ReLU prevents.
        coarse = _floor(length * (1024 / bins)) / 1024
        size = coarse + (length - coarse * bins) / bins
        return apply(ops.Relu(), size * self.steps[: bins + 1])

    def bounds(self, x: Value, regions: Value) -> list[Value]:
        """The inputs of RegionMax."""
        require_pictures(x.shape)
        if regions.shape[1:2] != (5,) or any(size != 1 for size in regions.shape[2:]):
            raise CaffeCompatError(f"the second bottom needs 5 values for each region, not {show_shape(regions.shape)}")
        regions = reshaped(regions.detach() if isinstance(regions, Tensor) else regions, 0, 5)
        found = []
        for axis, column, bins in zip((2, 3), (2, 1), self.bins, strict=True):
            edges = self.edges(columns(regions, column, column + 1), columns(regions, column + 2, column + 3), bins)
            starts, stops = (clamped(each, apply(ops.Length(axis), x)) for each in edges)
            found += [starts, apply(ops.Relu(), stops - starts)]
        images = clamped(_floor(columns(regions, 0, 1)), apply(ops.Length(0), x) - 1)
        return [found[0] + images * apply(ops.Length(2), x), *found[1:]]


@built_in("ROIPooling")
class ROIPooling(RegionPooling):
    """Fast R-CNN's: the maximum of each bin. An image number outside the batch stands for the nearest image."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.roi_pooling_param
        require_positive(settings, "pooled_h", "pooled_w", "spatial_scale")
        self.set_bins(settings.pooled_h, settings.pooled_w, settings.spatial_scale)

    def edges(self, near: Value, far: Value, bins: int) -> tuple[Value, Value]:
        first, last = _rounded(near * self.scale), _rounded(far * self.scale)
        edges = self.divided(apply(ops.Clip(1, None), last - first + 1), bins)
        return _floor(columns(edges, 0, bins)) + first, _ceil(columns(edges, 1, 0)) + first

    def forward(self, x: Value, regions: Value) -> Value:
        return apply(ops.RegionMax(), x, *self.bounds(x, regions))


@built_in("PSROIPooling")
class PSROIPooling(RegionPooling):
    """R-FCN's: the mean of each bin, in channels that are that bin's own."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.psroi_pooling_param
        require_positive(settings, "output_dim", "group_size", "spatial_scale")
        self.outputs: int = settings.output_dim
        self.set_bins(settings.group_size, settings.group_size, settings.spatial_scale)

    def edges(self, near: Value, far: Value, bins: int) -> tuple[Value, Value]:
        start, stop = _rounded(near) * self.scale, (_rounded(far) + 1) * self.scale
        edges = self.divided(apply(ops.Clip(0.1, None), stop - start), bins) + start
        return _floor(columns(edges, 0, bins)), _ceil(columns(edges, 1, 0))

    def forward(self, x: Value, regions: Value) -> Value:
        bins = self.bins[0]
        tops, heights, lefts, widths = self.bounds(x, regions)
        require_channels(x.shape, self.outputs * bins * bins)
        # As (output, bin row, bin column, column, the rows of all images).
        maps = apply(
            ops.Reshape((self.outputs, bins, bins), 0, 1), reshaped(apply(ops.Transpose((1, 3, 0, 2)), x), 0, 0, -1)
        )
        down, across = _shares(tops, heights, apply(ops.Range(4), maps)), _shares(lefts, widths, apply(ops.Range(3), x))
        means = []
        for column in range(bins):
            own = apply(ops.Reshape((), 2, 3), apply(ops.Slice(2, column, column + 1), maps))
            shares = apply(ops.Reshape((), 0, 1), apply(ops.Slice(0, column, column + 1), across))
            means.append(apply(ops.Reduce("sum", (3,)), apply(ops.MatMul(), shares, own) * down))
        return apply(ops.Transpose((2, 0, 1, 3)), concatenated(means, 3))


def _shares(starts: Value, lengths: Value, lines: Value) -> Value:
    """Each line's weight in each bin's mean, as (bins, R, lines)."""
    starts, lengths = (reshaped(apply(ops.Transpose((1, 0)), each), 0, 0, 1) for each in (starts, lengths))
    inside = apply(ops.Step(-0.5), lines - starts) * apply(ops.Step(0.5), starts + lengths - lines)
    return inside / apply(ops.Clip(1, None), lengths)
