"""Weights outside a network: what every file format is read into and written from."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError

Blob = NDArray[np.float32]

# Stands for a blob that the file leaves out because another layer shares it, as Caffe's HDF5 files do.
SHARED: Blob = np.zeros(0, np.float32)
# A file that compresses or repeats its values may hold this many for each of its bytes.
MAX_VALUES_PER_BYTE = 16


@dataclass
class Weights:
    """The blobs of each layer that has any, in Caffe's order, under the keys of `layer_keys`."""

    blobs: dict[str, list[Blob]]
    origin: str = "weights"
    # The type of every layer that the file lists, by name. It can tell which fork wrote the file.
    types: dict[str, str] = field(default_factory=dict)
    # For an ImageNet trunk from PyTorch: its first convolution, which still expects PyTorch's normalised RGB.
    imagenet_layer: str = ""

    def prefixed(self, prefix: str) -> Weights:
        """The same blobs, for layers whose names start with `prefix`."""
        blobs = {prefix + key: blobs for key, blobs in self.blobs.items()}
        types = {prefix + name: kind for name, kind in self.types.items()}
        return Weights(blobs, self.origin, types, self.imagenet_layer and prefix + self.imagenet_layer)


def merged(files: Sequence[Weights]) -> Weights:
    """The layers of all files, later files over earlier ones."""
    whole = Weights({}, " and ".join(weights.origin for weights in files))
    for weights in files:
        whole.blobs |= weights.blobs
        whole.types |= weights.types
        whole.imagenet_layer = weights.imagenet_layer or whole.imagenet_layer
    return whole


def layer_keys(names: Iterable[str]) -> list[str]:
    """Keys for the layers that have blobs: their names, with "#2" and so on added where Caffe let a name repeat."""
    seen: Counter[str] = Counter()
    keys = []
    for name in names:
        seen[name] += 1
        keys.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return keys


def numbered_blobs(found: dict[int, Blob]) -> list[Blob]:
    """A layer's blobs in order, from a file that stores them by number."""
    if max(found) >= len(found) + 8:
        raise CaffeCompatError(f"a layer has blob number {max(found)}, but only {len(found)} blob(s)")
    return [found.get(index, SHARED) for index in range(max(found) + 1)]


def require_plausible_size(values: int, file_bytes: int) -> None:
    """Refuse, before unpacking it, a small file that claims to hold huge weights."""
    if values > (limit := 2**24 + MAX_VALUES_PER_BYTE * file_bytes):
        raise CaffeCompatError(f"it claims {values:,} values; the limit for a file of its size is {limit:,}")
