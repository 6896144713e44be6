"""Whole numbers that travel in float blobs: labels, indices and ranks."""

from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import can_inspect


def checked_indices(blob: Tensor, count: int, what: str, ignored: int | None = None) -> Tensor:
    """`blob` cut to whole numbers, each below `count` or `ignored`. Caffe would read past the end of its memory."""
    indices = blob.detach().long()
    if can_inspect(indices):
        wrong = indices[((indices < 0) | (indices >= count)) & (True if ignored is None else indices != ignored)]
        if len(wrong):
            hint = "; to skip such pixels, set ignore_label" if what == "label" and ignored is None else ""
            raise CaffeCompatError(f"the {what} {int(wrong[0])} is outside 0 to {count - 1}{hint}")
    return indices
