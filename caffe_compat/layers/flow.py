"""The FlowNet fork's layers for flow fields, whose channels are x and y in pixels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, require_positive
from caffe_compat.layers.losses import Loss
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.resampling import number, rounded_up
from caffe_compat.schema.messages import enum_name
from caffe_compat.schema.shapes import Shape, require_channels, require_pictures, show_shape


@built_in("FlowWarp")
class FlowWarp(Layer):
    """Reads the first bottom where the second, a flow, points. What points outside gives 0 or NaN."""

    bottoms = (2, 2)

    def setup(self, *bottoms: Shape) -> None:
        self.outside = 0.0 if enum_name(self.spec.flow_warp_param, "fill_value") == "ZERO" else torch.nan

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_pictures(*bottoms)
        picture, flow = bottoms
        if flow != (picture[0], 2, *picture[2:]):
            raise CaffeCompatError(f"{show_shape(flow)} is not the shape of a flow for {show_shape(picture)}")
        return [picture]

    def forward(self, picture: Tensor, flow: Tensor) -> Tensor:
        self.top_shapes(tuple(picture.shape), tuple(flow.shape))
        height, width = picture.shape[2:]
        x = flow[:, 0].float() + torch.arange(width, device=flow.device)
        y = flow[:, 1].float() + torch.arange(height, device=flow.device)[:, None]
        inside = (x >= 0) & (y >= 0) & (x < width) & (y < height)
        grid = torch.where(inside[..., None], torch.stack(((2 * x + 1) / width - 1, (2 * y + 1) / height - 1), 3), 0)
        warped = functional.grid_sample(picture.float(), grid, padding_mode="border", align_corners=False)
        return torch.where(inside[:, None], warped, self.outside).to(picture.dtype)


@built_in("ChannelNorm")
class ChannelNorm(Layer):
    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_pictures(*bottoms)
        return [(bottoms[0][0], 1, *bottoms[0][2:])]

    def forward(self, x: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        return length


@built_in("FlowScale")
class FlowScale(Layer):
    """Turns flow into pixels of the frame, the second bottom, from those of the size that Resample rounded it up to.

    It stands for the 1x1 Convolution that a template fills with $SCALE_WIDTH and $SCALE_HEIGHT. Published weights lack
    that layer. Where a file does have it, its filters apply, as they would in Caffe.
    """

    bottoms = (2, 2)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.resample_param
        require_positive(settings, "width_multiple", "height_multiple")
        require_pictures(*bottoms)
        if bottoms[0][1] > 2:
            raise CaffeCompatError(f"{show_shape(bottoms[0])} is neither a flow nor a disparity")
        # For each channel, the frame's axis that it measures and that axis's multiple.
        self.axes = [(3, settings.width_multiple), (2, settings.height_multiple)][: bottoms[0][1]]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_channels(bottoms[0], len(self.axes))
        return [bottoms[0]]

    def fit_stored(self, blobs: list[Any]) -> list[Any]:
        channels = len(self.axes)
        for shape in ((channels, channels, 1, 1), (channels,))[len(self.blobs) : len(blobs)]:
            self.add_blob(shape, learned=False)
        return blobs

    def forward(self, flow: Tensor, frame: Tensor) -> Tensor:
        if self.blobs:
            return functional.conv2d(flow, *(blob.to(flow) for blob in self.blobs))
        lengths = [(frame.shape[axis], multiple) for axis, multiple in self.axes]
        scales = [number(length, flow) / number(rounded_up(length, multiple), flow) for length, multiple in lengths]
        return flow * torch.stack(scales).to(flow.dtype).reshape(1, -1, 1, 1)  # OpenVINO mishandles fewer axes


@built_in("L1Loss")
class L1Loss(Loss):
    """Of the difference of two bottoms, or of one. With `l2_per_location` it is the end-point error. NaN is skipped."""

    bottoms = (1, 2)
    options = ()

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        settings = self.spec.l1_loss_param
        self.per_location, self.per_entry = settings.l2_per_location, settings.normalize_by_num_entries
        self.epsilon, self.plateau, self.prescaled = (
            settings.epsilon,
            settings.plateau,
            settings.l2_prescale_by_channels,
        )
        if len(bottoms[0]) < 2:
            raise CaffeCompatError("needs bottoms of at least two axes")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return super().top_shapes(bottoms[0], bottoms[-1])

    def forward(self, x: Tensor, *target: Tensor) -> Tensor:
        # Unlike the fork, a NaN prediction makes the loss NaN: only what the target lacks is skipped.
        known = ~(target[0].reshape(x.shape) if target else x).isnan()
        errors = torch.where(known, torch.sub(*self.paired(x, *target)) if target else x.float(), 0)
        if self.per_location:
            squares = errors.square().mean(1) if self.prescaled else errors.square().sum(1)
            squares = squares * (squares >= self.plateau**2) if self.plateau > 0 else squares
            sizes = (squares + self.epsilon).clamp(min=1e-30).sqrt()  # the root of 0 has no gradient
        else:
            sizes = errors.abs() * (errors.abs() >= self.plateau) if self.plateau > 0 else errors.abs()
        total: Tensor = sizes.sum()
        return total / ((known.sum() / x.shape[1]).clamp(min=1e-30) if self.per_entry else x.shape[0])
