"""From frames and flow to a network's input blobs, as `model_info` describes them. Training and detection share it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.media import Array, Flow
from caffe_compat.media.camera_motion import relative_flow
from caffe_compat.media.flow import consistency_error, flow_gradient, warp, warping_error
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.pictures import flow_to_color
from caffe_compat.schema.messages import Message, enum_name
from caffe_compat.schema.usage import PICTURE_ROLES

Need = Literal["next_image", "previous_image", "flow", "reverse_flow", "backward_flow", "maps"]


class Role(NamedTuple):
    """`make` gives (H, W) or (H, W, C) from the `needs`: a `FramePair`'s attributes or another model's maps."""

    channels: int
    needs: tuple[Need, ...]
    make: Callable[[FramePair], Array] | None


def _known(values: Array) -> Array:
    return values if cv2.checkRange(values)[0] else np.nan_to_num(values, nan=0, posinf=0, neginf=0)


def _warping_error(pair: FramePair, neighbour: Array, flow: Flow) -> Array:
    return warping_error(pair.image, warp(neighbour, _known(flow)))


def _motion_cues(pair: FramePair) -> Array:
    from caffe_compat.media.motion_cues import motion_cues  # numba is slow to import

    if pair.cues is None:
        pair.cues = motion_cues(pair.image, pair.next_image, _known(pair.flow), _known(pair.reverse_flow))
    return pair.cues.transpose(1, 2, 0)


ROLES = {
    "IMAGE": Role(3, (), lambda pair: pair.image),
    "NEXT_IMAGE": Role(3, ("next_image",), lambda pair: pair.next_image),
    "PREVIOUS_IMAGE": Role(3, ("previous_image",), lambda pair: pair.previous_image),
    "COLOR_FLOW": Role(3, ("flow",), lambda pair: flow_to_color(pair.flow)),
    "FLOW": Role(2, ("flow",), lambda pair: _known(pair.flow)),
    "BACKWARD_FLOW": Role(2, ("backward_flow",), lambda pair: _known(pair.backward_flow)),
    "FLOW_GRADIENT": Role(1, ("flow",), lambda pair: _known(flow_gradient(pair.flow))),
    "BACKWARD_FLOW_GRADIENT": Role(1, ("backward_flow",), lambda pair: _known(flow_gradient(pair.backward_flow))),
    "WARPING_ERROR": Role(1, ("next_image", "flow"), lambda pair: _warping_error(pair, pair.next_image, pair.flow)),
    "BACKWARD_WARPING_ERROR": Role(
        1,
        ("previous_image", "backward_flow"),
        lambda pair: _warping_error(pair, pair.previous_image, pair.backward_flow),
    ),
    "CONSISTENCY_ERROR": Role(
        1, ("flow", "reverse_flow"), lambda pair: consistency_error(_known(pair.flow), _known(pair.reverse_flow))
    ),
    "MOTION_CUES": Role(15, ("next_image", "flow", "reverse_flow"), _motion_cues),
    "RELATIVE_FLOW": Role(3, ("flow",), lambda pair: relative_flow(_known(pair.flow))),
    "MOTION_BOUNDARY": Role(1, ("maps",), None),
    "THREE_EDGES": Role(3, ("maps",), None),
}


def role_of(info: Message) -> str:
    return enum_name(info, "role")


def needs(inputs: Iterable[Message]) -> set[Need]:
    """What these InputInfos use besides the frame itself."""
    return {need for info in inputs for need in ROLES[role_of(info)].needs}


def is_picture(info: Message) -> bool:
    return role_of(info) in PICTURE_ROLES


def channel_count(info: Message) -> int:
    return 1 if is_picture(info) and enum_name(info, "channels") == "GREY" else ROLES[role_of(info)].channels


def mean_and_scale(info: Message, channels: int | None = None) -> tuple[Array, Array]:
    """The checked mean and scale of an InputInfo, each float32 (C, 1, 1). By default C is that of its role."""
    count = channels or channel_count(info)
    for field, values in (("mean", info.mean), ("scale", info.scale)):
        if len(values) not in (0, 1, count) or not np.isfinite(values).all():
            raise CaffeCompatError(
                f"input {info.name!r} has {count} channel{'s' * (count > 1)}, so its {field} must be one finite number"
                f"{f' or {count}' * (count > 1)}, not {', '.join(f'{value:g}' for value in values)}"
            )
    mean, scale = (np.resize(np.float32(values), (count, 1, 1)) for values in (info.mean or 0, info.scale or 1))
    return mean, scale


def check_input(info: Message, shape: Sequence[int]) -> None:
    """Refuse an InputInfo that cannot fill an input of `shape`, which is empty if it is not known."""
    if info.mean_file:
        raise CaffeCompatError(f"cannot find the mean file {info.mean_file}; supply it, or give --mean")
    if shape and (len(shape) != 4 or shape[1] != channel_count(info)):
        raise CaffeCompatError(
            f"input {info.name!r} has the shape {tuple(shape)}, "
            f"but as {role_of(info)} it would get {channel_count(info)} channel(s)"
        )
    mean_and_scale(info)


def network_input(
    pair: FramePair, info: Message, maps: Mapping[str, Array] | None = None, compact: bool = False
) -> Array:
    """The float32 (C, H, W) blob for one InputInfo. Unknown flow counts as no motion.

    `maps` holds, by role, what other models found: (H, W) for MOTION_BOUNDARY and (H, W, 3) for THREE_EDGES.
    With `compact`, whole numbers that need no mean or scale keep their small type.
    """
    means, scales = mean_and_scale(info)
    name = role_of(info)
    role = ROLES[name]
    if role.make is None and name not in (maps or {}):
        raise CaffeCompatError(f"input {info.name!r} needs {name} maps, and none were given")
    values = role.make(pair) if role.make else (maps or {})[name]
    planes = _planes(values, enum_name(info, "channels") if is_picture(info) else None)
    if compact and not (info.mean or info.scale or info.normalize):
        return np.stack(planes)

    largest = np.float32(max(np.abs(plane, dtype=np.float32).max() for plane in planes) if info.normalize else 0)
    blob = np.empty((len(planes), *planes[0].shape), np.float32)
    for out, plane, mean, scale in zip(blob, planes, means.flat, scales.flat, strict=True):
        out[...] = plane
        if largest:
            out /= largest
        if mean:
            out -= mean
        if scale != 1:
            out *= scale
    return blob


def _planes(values: Array, order: str | None) -> list[Array]:
    if order is None:
        return list(np.atleast_3d(values).transpose(2, 0, 1))
    if order == "GREY":
        return [cv2.cvtColor(values, cv2.COLOR_RGB2GRAY)]
    return list(cv2.split(values))[:: -1 if order == "BGR" else 1]
