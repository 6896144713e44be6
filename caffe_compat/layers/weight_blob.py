"""A layer's weights behind pycaffe's Blob, for scripts and for Python layers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer
from caffe_compat.layers.host_blob import Array, Blob, BlobVec


class _HostArray:
    """On a CPU `values` is a parameter's own memory. Otherwise it is a copy, and `sync` merges what both sides got."""

    def __init__(self, tensor: Tensor) -> None:
        self.values = tensor.data.to("cpu", torch.float32).contiguous()
        # The copy's bits at the last `sync`, which show what has been written to it since.
        self._synced: Tensor | None = None
        self.sync(tensor)

    def sync(self, tensor: Tensor) -> None:
        self.stamp = _stamp(tensor)
        if self.values.data_ptr() == tensor.data_ptr():
            self._synced = None
            return
        bits = self.values.view(torch.int32)  # so that NaN equals itself
        if self._synced is not None and (written := bits != self._synced).any():
            tensor.data.copy_(torch.where(written.to(tensor.device), self.values.to(tensor), tensor.data))
        self.values.copy_(tensor.data)
        self._synced = bits.clone()


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return tensor._version, tensor.data_ptr()


# By parameter, so that all layers and nets that share one see the same array.
_HOST_ARRAYS = WeakTensorKeyDictionary()


class WeightBlob(Blob):
    """Whichever parameter the layer now holds at `index`."""

    def __init__(self, layer: Layer, index: int) -> None:
        super().__init__(layer.blobs[index].shape)
        self._layer, self._index = layer, index
        # Whether anyone has had the means to change the weights through this blob.
        self.is_exposed = False

    @property
    def tensor(self) -> nn.Parameter:
        if self.values.catch_up:  # before the weights can change
            self.values.catch_up()
        self.is_exposed = True
        return self._parameter

    @property
    def _parameter(self) -> nn.Parameter:
        parameter: nn.Parameter = getattr(self._layer.blobs, str(self._index))
        return parameter

    @property
    def data(self) -> Array:
        tensor = self.tensor
        if tensor not in _HOST_ARRAYS:
            _HOST_ARRAYS[tensor] = _HostArray(tensor)
        host: _HostArray = _HOST_ARRAYS[tensor]
        if host.stamp != _stamp(tensor):
            host.sync(tensor)
        return host.values.numpy().reshape(self.shape)

    @data.setter
    def data(self, values: Array) -> None:
        self.data[...] = values

    def reshape(self, *sizes: int) -> None:
        if sizes != self.shape:
            raise CaffeCompatError("the shape of weights is fixed once their layer is set up; edit the prototxt")

    def share(self, other: WeightBlob) -> None:
        """Use the very weights of `other`."""
        if other.count != self.count:
            raise CaffeCompatError(f"cannot put {other} in place of {self}")
        if self.tensor.requires_grad:
            other.tensor.requires_grad_()
        self._layer.share_blob(self._index, other.tensor)

    def sync(self) -> None:
        if host := _HOST_ARRAYS.get(self._parameter):
            host.sync(self._parameter)


class WeightVec(BlobVec):
    """A layer's `blobs`. As in Caffe, assigning an item gives the layer those weights."""

    def __init__(self, layer: Layer) -> None:
        self.weights = [WeightBlob(layer, index) for index in range(len(layer.blobs))]
        super().__init__(self.weights)

    def __setitem__(self, index: Any, given: Any) -> None:
        pairs = (
            zip(self.weights[index], given, strict=True) if isinstance(index, slice) else [(self.weights[index], given)]
        )
        for own, other in pairs:
            if not isinstance(other, WeightBlob):
                raise CaffeCompatError("only a layer's blob can replace weights; for values, use `.data[...] = values`")
            own.share(other)

    def add_blob(self, *sizes: int) -> None:
        raise CaffeCompatError("weights can be added only while a Python layer is set up")


@contextmanager
def syncing(blobs: Iterable[WeightBlob]) -> Iterator[None]:
    """Torch sees in the block what was written to the arrays before it, and the arrays then show what torch wrote."""
    blobs = list(blobs)
    for blob in blobs:
        blob.sync()
    try:
        yield
    finally:
        for blob in blobs:
            blob.sync()
