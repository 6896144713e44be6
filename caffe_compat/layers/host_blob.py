"""pycaffe's Blob: values and gradients as NumPy arrays that may be written to."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.shapes import MAX_BLOB_VALUES, Shape, show_shape

Array = NDArray[np.float32]


class Memory:
    """A blob's data or its diff. A result stays a tensor until someone asks for the array.

    From then on, as in Caffe, that array shows every later result of no greater size.
    """

    def __init__(self) -> None:
        self._buffer: Array | None = None
        self._tensor: Tensor | None = None
        # Writes the values, where a faster way to the outputs has passed this blob by.
        self.catch_up: Callable[[], None] | None = None

    @property
    def is_watched(self) -> bool:
        return self._buffer is not None

    def array(self, shape: Shape) -> Array:
        if self.catch_up:
            self.catch_up()
        size = math.prod(shape)
        if self._buffer is None or self._buffer.size < size:
            self._buffer = np.zeros(size, np.float32)
        array = self._buffer[:size].reshape(shape)
        tensor, self._tensor = self._tensor, None
        if tensor is not None and tensor.numel() >= size:
            torch.from_numpy(array).copy_(tensor if tensor.shape == shape else tensor.flatten()[:size].view(shape))
        return array

    def read(self, shape: Shape, device: torch.device) -> Tensor:
        """The values now. Later writes to the array do not change the tensor."""
        if self.catch_up:
            self.catch_up()
        if self._tensor is not None and self._tensor.shape == shape:
            return self._tensor.to(device)
        if self._tensor is None and self._buffer is None:
            return torch.zeros(shape, device=device)
        # NumPy copies, since torch's threads would go on spinning while those of another back end need the cores.
        return torch.from_numpy(self.array(shape).copy()).to(device)

    def write(self, tensor: Tensor) -> None:
        self._tensor, self.catch_up = tensor.detach(), None
        if self.is_watched:
            self.array(tuple(tensor.shape))


def _legacy_size(axis: int) -> property:
    def size(blob: Blob) -> int:
        if len(blob.shape) > 4:
            raise CaffeCompatError(f"a blob of {show_shape(blob.shape)} has no num, channels, height and width")
        return (*blob.shape, 1, 1, 1, 1)[axis]

    return property(size)


class Blob:
    num, channels, height, width = map(_legacy_size, range(4))

    def __init__(self, shape: Sequence[int] = ()) -> None:
        self.shape: Shape = tuple(shape)
        self.values, self.gradients = Memory(), Memory()

    @property
    def data(self) -> Array:
        return self.values.array(self.shape)

    @data.setter
    def data(self, values: Any) -> None:  # lets `blob.data *= 2` work
        self.data[...] = values

    @property
    def diff(self) -> Array:
        return self.gradients.array(self.shape)

    @diff.setter
    def diff(self, values: Any) -> None:
        self.diff[...] = values

    def reshape(self, *sizes: int) -> None:
        shape = tuple(map(operator.index, sizes))
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_BLOB_VALUES:
            raise CaffeCompatError(f"a blob cannot be {show_shape(shape)}; the limit is {MAX_BLOB_VALUES:,} values")
        self.shape = shape

    def assign(self, tensor: Tensor) -> None:
        """Take the tensor's shape and values."""
        self.shape = tuple(tensor.shape)
        self.values.write(tensor)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<Blob {show_shape(self.shape)}>"


class BlobVec(list[Blob]):
    def add_blob(self, *sizes: int) -> None:
        self.append(blob := Blob())
        blob.reshape(*sizes)
