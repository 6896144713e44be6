"""Weights outside a network: what every file format is read into and written from."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Blob = NDArray[np.float32]


@dataclass
class Weights:
    """The blobs of each layer that has any, in Caffe's order, under the keys of `layer_keys`."""

    blobs: dict[str, list[Blob]]
    origin: str = "weights"
    # The type of every layer that the file lists, by name. It can tell which fork wrote the file.
    types: dict[str, str] = field(default_factory=dict)


def layer_keys(names: Iterable[str]) -> list[str]:
    """Keys for the layers that have blobs: their names, with "#2" and so on added where Caffe let a name repeat."""
    seen: Counter[str] = Counter()
    keys = []
    for name in names:
        seen[name] += 1
        keys.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return keys
