"""A layer's weights behind pycaffe's Blob."""

import torch
from torch import nn

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.host_blob import Array, Blob


class WeightBlob(Blob):
    """On a CPU `data` is the parameter's own memory. Otherwise it is a copy, which `push` and `pull` keep equal."""

    def __init__(self, tensor: nn.Parameter) -> None:
        super().__init__(tensor.shape)
        self.tensor = tensor
        self._array: Array | None = None

    @property
    def is_watched(self) -> bool:
        return self._array is not None

    @property
    def data(self) -> Array:
        if self._array is None:
            if self.values.catch_up:  # before the weights can change
                self.values.catch_up()
            self._array = self.tensor.detach().cpu().contiguous().numpy()
        return self._array

    @data.setter
    def data(self, values: Array) -> None:
        self.data[...] = values

    def reshape(self, *sizes: int) -> None:
        if sizes != self.shape:
            raise CaffeCompatError("the shape of weights follows from the prototxt; edit that")

    def push(self) -> None:
        if self._is_copy():
            self.tensor.data.copy_(torch.from_numpy(self.data))

    def pull(self) -> None:
        if self._is_copy():
            torch.from_numpy(self.data).copy_(self.tensor.detach())

    def _is_copy(self) -> bool:
        return self._array is not None and self._array.ctypes.data != self.tensor.data_ptr()
