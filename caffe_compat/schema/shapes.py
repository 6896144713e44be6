"""Blobs' shapes, and the checks on them that layers and operations share."""

import math
from collections.abc import Sequence

from caffe_compat.errors import CaffeCompatError

Shape = tuple[int, ...]

MAX_BLOB_VALUES = 2**31 - 1  # Caffe's own limit
MAX_AXES = 32  # likewise


def show_shape(*shapes: Sequence[int]) -> str:
    return ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)


def require_sound_shape(what: str, shape: Sequence[int]) -> None:
    if len(shape) > MAX_AXES or min(shape, default=1) < 1 or math.prod(shape) > MAX_BLOB_VALUES:
        limits = f"a blob has up to {MAX_AXES} axes and 1 to {MAX_BLOB_VALUES:,} values"
        raise CaffeCompatError(f"{what} would be {show_shape(shape[: MAX_AXES + 1])}; {limits}")


def canonical_axis(axis: int, rank: int) -> int:
    """An axis counted from the front, where the prototxt may count from the back."""
    if not -rank <= axis < rank:
        raise CaffeCompatError(f"axis {axis} does not exist in a blob with {rank} axes")
    return axis % rank


def require_same_shapes(*shapes: Sequence[int]) -> None:
    """Caffe never broadcasts where torch silently would."""
    if any(shape != shapes[0] for shape in shapes[1:]):
        raise CaffeCompatError(f"the bottoms' shapes differ: {show_shape(*shapes)}")


def require_pictures(*shapes: Sequence[int]) -> None:
    for shape in shapes:
        if len(shape) != 4:
            raise CaffeCompatError(f"needs blobs of four axes, NxCxHxW, not {show_shape(shape)}")


def require_channels(shape: Sequence[int], channels: int, axis: int = 1) -> None:
    """The weights fix how many channels a layer takes, whatever else a later input changes."""
    if len(shape) <= axis or shape[axis] != channels:
        raise CaffeCompatError(f"its weights are for {channels} channels, but the bottom is {show_shape(shape)}")


def four_axes(shape: Sequence[int]) -> Shape:
    """Older layers see every blob as NxCxHxW, and give their tops that form."""
    if len(shape) > 4:
        raise CaffeCompatError(f"takes at most four axes, not {show_shape(shape)}")
    return (*shape, 1, 1, 1, 1)[:4]


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
