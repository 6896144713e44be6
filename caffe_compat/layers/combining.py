"""Layers that join several blobs into one."""

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, canonical_axis, require_same_shapes
from caffe_compat.layers.registry import register_layer


@register_layer("Concat")
class Concat(Layer):
    bottoms = (1, None)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.concat_param
        if settings.HasField("axis") and settings.HasField("concat_dim"):
            raise CaffeCompatError("give axis or concat_dim, not both")
        axis = settings.concat_dim if settings.HasField("concat_dim") else settings.axis
        self.axis = canonical_axis(axis, len(bottoms[0]))

    def forward(self, *bottoms: Tensor) -> Tensor:
        return torch.cat(bottoms, self.axis)


@register_layer("MaxSelection")
class MaxSelection(Layer):
    """Selection fusion: the largest of mask times prediction over the streams.

    The first bottom holds one linear mask for each stream, (N, S, H, W). The others are the streams' logits, as S
    blobs of (N, 1, H, W) or one of (N, S, H, W). The top is a logit, (N, 1, H, W).
    """

    bottoms = (2, None)

    def forward(self, masks: Tensor, *predictions: Tensor) -> Tensor:
        logits = torch.cat(predictions, 1)
        require_same_shapes(masks, logits)
        return (masks * logits).amax(1, keepdim=True)
