"""What a running network is fed: its `model_info`, the defaults, and the user's overrides on top."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isqrt

from caffe_compat.errors import CaffeCompatError, listing, located
from caffe_compat.files import PathLike
from caffe_compat.inference.mean_files import read_mean
from caffe_compat.media import MAX_PIXELS, Array
from caffe_compat.media.inputs import check_input, is_picture
from caffe_compat.schema.definition import Definition
from caffe_compat.schema.messages import Message, copied, pb
from caffe_compat.schema.signature import Signature
from caffe_compat.schema.usage import complete_model_info, guess_inputs

_MAX_RESOLUTION = isqrt(MAX_PIXELS)


@dataclass(frozen=True)
class Preprocessing:
    """Overrides for every picture that a network takes. The network gets (value - mean) * scale, from 0 to 255.

    Args:
        mean: One number or one for each channel, or a .binaryproto or .npy file, which gives its average for each.
        scale: One number, or one for each channel.
        channels: "bgr", "rgb" or "grey". `mean` and `scale` follow this order.
        size: The height and width at which the network runs.

    Raises:
        CaffeCompatError: The mean's file cannot be read.
    """

    mean: Sequence[float] | PathLike | None = None
    scale: Sequence[float] | None = None
    channels: str | None = None
    size: tuple[int, int] | None = None
    # What a mean file holds, as (C, H, W).
    mean_picture: Array | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.mean, str | os.PathLike):
            object.__setattr__(self, "mean_picture", picture := read_mean(self.mean))
            object.__setattr__(self, "mean", picture.mean((1, 2), float).tolist())
        for name in ("mean", "scale", "size"):  # as tuples they can be hashed, and the caller cannot change them
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(values))

    def apply(self, info: Message) -> None:
        """Change a ModelInfo in place."""
        pictures = [each for each in info.input if is_picture(each)]
        if not pictures and (self.mean, self.scale, self.channels) != (None, None, None):
            raise CaffeCompatError("this model takes no picture, so there is no mean, scale or channel order to set")
        for each in pictures:
            if self.channels is not None:
                self._reorder(each, self.channels.upper().replace("GRAY", "GREY"))
            if self.mean is not None:
                each.mean[:] = self.mean
                each.ClearField("mean_file")
            if self.scale is not None:
                each.scale[:] = self.scale
        if self.size is not None:
            check_size(*self.size)
            info.height, info.width = self.size

    @staticmethod
    def _reorder(info: Message, order: str) -> None:
        if order not in pb.InputInfo.Channels.keys():  # noqa: SIM118 (an enum, not a dict)
            raise CaffeCompatError(f"the channel order is bgr, rgb or grey, not {order.lower()!r}")
        if info.channels != pb.InputInfo.Channels.Value(order):  # each colour keeps its mean and scale
            info.mean.reverse()
            info.scale.reverse()
        info.channels = order


def check_size(height: int, width: int) -> None:
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise CaffeCompatError(f"cannot run at {width}x{height}: a picture has from 1 to {MAX_PIXELS:,} pixels")


def resolve_info(signature: Signature, origin: str, overrides: Preprocessing, resolution: int | None = None) -> Message:
    """The complete ModelInfo for a network that is about to be fed frames, or the reason why it cannot be."""
    if signature.net.layer:
        definition = Definition(signature.net, origin, signature.dialect)
        info = complete_model_info(definition, signature.net.layer, signature.inputs)
    else:
        info = copied(signature.model_info)
        info.input.extend(guess_inputs(signature.inputs, info.input))
    overrides.apply(info)
    if resolution is not None:
        if not 1 <= resolution <= _MAX_RESOLUTION:
            raise CaffeCompatError(
                f"the resolution is a number of pixels from 1 to {_MAX_RESOLUTION}, not {resolution}"
            )
        if overrides.size:
            raise CaffeCompatError("--resolution and --size both say how large the network runs; give one of them")
        info.height = info.width = 0

    with located(origin):
        if unfilled := [name for name in signature.inputs if name not in {each.name for each in info.input}]:
            raise CaffeCompatError(
                f"cannot tell what to feed to {listing(map(repr, unfilled))}: give it a role in model_info, "
                "or pick a --blob that does not depend on it"
            )
        if not info.input:
            raise CaffeCompatError("the output depends on no input")
        for each in info.input:
            check_input(each, signature.inputs[each.name])
            _adopt_fixed_size(info, signature.inputs[each.name], signature.free_axes[each.name])
        if resolution and info.height:
            raise CaffeCompatError(f"it runs only at {info.width}x{info.height}, so it has no other resolution")
    if info.height or info.width:
        check_size(info.height, info.width)
    return info


def _adopt_fixed_size(info: Message, shape: Sequence[int], free_axes: Sequence[int]) -> None:
    if not shape or {2, 3} <= set(free_axes):
        return
    if info.height and any(
        axis not in free_axes and shape[axis] != size for axis, size in ((2, info.height), (3, info.width))
    ):
        raise CaffeCompatError(f"it runs only at {shape[3]}x{shape[2]}, not at {info.width}x{info.height}")
    if not info.height:
        info.height, info.width = shape[2:]
