"""`caffe.io`: pictures as float arrays of height x width x channels, their preparation, and blobs as messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import PathLike
from caffe_compat.media import Array
from caffe_compat.pycaffe.proto import caffe_pb2 as caffe_pb2  # scripts reach it through this module
from caffe_compat.schema.messages import Message, pb

_LUMINANCE = np.array([0.2125, 0.7154, 0.0721], np.float32)  # scikit-image's, which pycaffe uses


class ShapeError(CaffeCompatError, ValueError):
    """pycaffe raises ValueError here, and scripts catch it."""


def blobproto_to_array(blob: Message, return_diff: bool = False) -> Array:
    values = (blob.diff or blob.double_diff) if return_diff else (blob.data or blob.double_data)
    legacy = ("num", "channels", "height", "width")
    shape = [getattr(blob, name) for name in legacy] if any(map(blob.HasField, legacy)) else blob.shape.dim
    return np.array(values, float).reshape(shape)


def array_to_blobproto(arr: Array, diff: Array | None = None) -> Message:
    gradients = [] if diff is None else diff.astype(float).ravel().tolist()
    return pb.BlobProto(shape={"dim": arr.shape}, data=arr.astype(float).ravel().tolist(), diff=gradients)


def arraylist_to_blobprotovector_str(arraylist: Iterable[Array]) -> bytes:
    return bytes(pb.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString())


def blobprotovector_str_to_arraylist(serialised: bytes) -> list[Array]:
    return [blobproto_to_array(blob) for blob in pb.BlobProtoVector.FromString(serialised).blobs]


def array_to_datum(arr: Array, label: int | None = None) -> Message:
    if arr.ndim != 3:
        raise ShapeError(f"a Datum is channels x height x width, not {arr.shape}")
    values = {"data": arr.tobytes()} if arr.dtype == np.uint8 else {"float_data": arr.astype(float).ravel().tolist()}
    channels, height, width = arr.shape
    return pb.Datum(channels=channels, height=height, width=width, label=label, **values)


def datum_to_array(datum: Message) -> Array:
    values = np.frombuffer(datum.data, np.uint8).copy() if datum.data else np.array(datum.float_data, float)
    return values.reshape(datum.channels, datum.height, datum.width)


def load_image(filename: PathLike, color: bool = True) -> NDArray[np.float32]:
    """RGB, or with `color=False` one channel, from 0 to 1. As in pycaffe, alpha is dropped."""
    from caffe_compat.media.images import read_colors

    picture = read_colors(filename)
    if picture.shape[2] == 1:
        return picture.repeat(3, 2) if color else picture
    return picture if color else (picture @ _LUMINANCE)[..., None]


def resize_image(im: Array, new_dims: Sequence[int], interp_order: int = 1) -> NDArray[np.float32]:
    """With no smoothing. As in pycaffe, pictures align their edges and other arrays their corner pixels' centres."""
    from scipy.ndimage import zoom

    factors = (new_dims[0] / im.shape[0], new_dims[1] / im.shape[1])
    is_picture = im.shape[-1] in (1, 3)
    rule: dict[str, Any] = {"mode": "mirror", "grid_mode": True} if is_picture else {"mode": "nearest"}
    planes = [zoom(plane.astype(np.float32), factors, order=interp_order, **rule) for plane in np.moveaxis(im, 2, 0)]
    resized = np.stack(planes, 2)
    return np.asarray(resized.clip(im.min(), im.max()) if is_picture else resized, np.float32)


def oversample(images: Iterable[Array], crop_dims: Sequence[int]) -> NDArray[np.float32]:
    """Ten crops of each picture: the four corners and the centre, then their mirror images."""
    height, width = map(int, crop_dims)
    crops: list[Array] = []
    for image in images:
        down, across = image.shape[0] - height, image.shape[1] - width
        if min(down, across) < 0:
            raise ShapeError(f"cannot crop {height}x{width} from a picture of {image.shape[0]}x{image.shape[1]}")
        corners = ((0, 0), (0, across), (down, 0), (down, across), (down // 2, across // 2))
        five = [image[top : top + height, left : left + width] for top, left in corners]
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)


class Transformer:
    """Prepares pictures for the inputs whose shapes it is given.

    In order: resize, transpose, swap channels, apply the raw scale, subtract the mean, apply the input scale.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Array] = {}
        self.input_scale: dict[str, float] = {}

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            raise CaffeCompatError(f"the Transformer has no input {name!r}; it has {listing(self.inputs)}")
        return tuple(self.inputs[name])

    def preprocess(self, in_: str, data: Array) -> NDArray[np.float32]:
        size = self._shape(in_)[2:]
        blob = np.array(data, np.float32) if data.shape[:2] == size else resize_image(data, size)
        if in_ in self.transpose:
            blob = blob.transpose(self.transpose[in_])
        if in_ in self.channel_swap:
            blob = blob[list(self.channel_swap[in_])]
        blob *= self.raw_scale.get(in_, 1)
        blob -= self.mean.get(in_, 0)
        blob *= self.input_scale.get(in_, 1)
        return blob

    def deprocess(self, in_: str, data: Array) -> Array:
        """The reverse of `preprocess`, but for the resizing."""
        self._shape(in_)
        picture = data.squeeze() / self.input_scale.get(in_, 1) + self.mean.get(in_, 0)
        picture = np.asarray(picture / self.raw_scale.get(in_, 1), np.result_type(data, np.float32))
        if in_ in self.channel_swap:
            picture = picture[np.argsort(self.channel_swap[in_])]
        if in_ in self.transpose:
            picture = picture.reshape(-1, *picture.shape[-2:]).transpose(np.argsort(self.transpose[in_]))
        return picture

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        if len(order) != len(self._shape(in_)) - 1:
            raise ShapeError(f"{in_!r} needs an order of {len(self._shape(in_)) - 1} axes, not {len(order)}")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        if len(order) != self._shape(in_)[1]:
            raise ShapeError(f"{in_!r} needs an order of {self._shape(in_)[1]} channels, not {len(order)}")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_input_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.input_scale[in_] = scale

    def set_mean(self, in_: str, mean: Array) -> None:
        """One value for each channel, or a picture, channels first, which is resized to the input."""
        shape, mean = self._shape(in_)[1:], np.asarray(mean)
        planes = mean[:, None, None] if mean.ndim == 1 else mean[None] if mean.ndim == 2 else mean
        if planes.ndim != 3 or len(planes) != shape[0]:
            raise ShapeError(f"a mean of shape {mean.shape} does not suit {in_!r}, whose samples are {shape}")
        if mean.ndim > 1 and planes.shape != shape:
            planes = resize_image(planes.transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = planes
