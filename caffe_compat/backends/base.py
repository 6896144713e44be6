"""What every back end offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

import numpy as np

from caffe_compat.backends.tiling import Results, run_in_tiles
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.graph.graph import Graph
from caffe_compat.schema.shapes import Shape
from caffe_compat.schema.signature import Blobs

Precision = Literal["exact", "fast"]

# A GPU gains nothing from a larger batch.
_LARGEST_BATCH, _BATCH_PIXELS = 16, 4_000_000


class Engine(ABC):
    """A network that is ready to run. Several threads may call one engine at once."""

    # The memory that the blobs inside the network may take. A larger picture is run in tiles.
    memory_budget = 500 << 20
    # Whether it decides for itself which of several threads' calls run at once.
    takes_turns = False

    def __init__(self, metadata: Metadata, backend: str, device: str = "cpu", graph: Graph | None = None) -> None:
        """Inputs are checked against the `graph`'s shapes, since kernels may crash on a blob that is too small."""
        self.signature = metadata.signature
        self.locality = metadata.locality
        # "native", "onnxruntime" or "torch".
        self.backend = backend
        # "cpu" or "cuda:N".
        self.device = device
        # What the convolutions compute in, such as "fp32".
        self.numbers = metadata.numbers
        outline = graph and graph.with_arrays(lambda weights: np.broadcast_to(np.float32(0), weights.shape))
        self._shapes_inside = lru_cache(64)(lambda shapes: outline.shapes(dict(shapes)) if outline else {})

    @property
    def description(self) -> str:
        return f"{self.backend}, {self.numbers}"

    def __call__(self, blobs: Blobs) -> Results:
        """The outputs for preprocessed inputs, which have a batch axis and any numeric type and memory order."""
        blobs = self._checked(blobs)
        try:
            if self.locality is None or len({(len(blob), *blob.shape[2:]) for blob in blobs.values()}) > 1:
                return self.run_whole(blobs)
            pixels = int(self.memory_budget / 4 / self.locality.values_per_pixel)
            return run_in_tiles(self.run_whole, blobs, self.locality, pixels, self._takes_any_batch)
        except MemoryError as error:
            why = "" if self.locality else ", and this network sees the whole picture, so it cannot be tiled"
            raise CaffeCompatError(f"there is not enough memory for an input of this size{why}") from error

    def batch_size(self, shape: Shape) -> int:
        """How many inputs of this shape, given without the batch axis, are best run together."""
        if self.device == "cpu" or not self._takes_any_batch:
            return 1
        return int(np.clip(_BATCH_PIXELS // np.prod(shape[1:]), 1, _LARGEST_BATCH))

    @abstractmethod
    def run_whole(self, blobs: Blobs) -> Results:
        """As a call, without checks or tiles. The caller may keep the results."""

    @property
    def _takes_any_batch(self) -> bool:
        """Only a local network is known to treat the samples of a batch apart."""
        return self.locality is not None and all(0 in axes for axes in self.signature.free_axes.values())

    def _checked(self, blobs: Blobs) -> Blobs:
        inputs = self.signature.inputs
        if blobs.keys() != inputs.keys():
            raise CaffeCompatError(f"the inputs are {listing(map(repr, inputs))}, not {listing(map(repr, blobs))}")
        for name, declared in inputs.items():
            shape, free = blobs[name].shape, self.signature.free_axes[name]
            expected = [None if axis in free else size for axis, size in enumerate(declared)]
            fits = len(shape) == len(expected) and all(b in (None, a) for a, b in zip(shape, expected, strict=True))
            if 0 in shape or (declared and not fits):
                wanted = ", ".join("any" if size is None else str(size) for size in expected)
                raise CaffeCompatError(f"input {name!r} has the shape {shape}, but must be ({wanted})")
        self._shapes_for(blobs)
        return blobs

    def _shapes_for(self, blobs: Blobs) -> Mapping[str, Shape]:
        """Of all the graph's values, if there is a graph. Raises if the inputs do not suit it."""
        return self._shapes_inside(tuple((name, blob.shape) for name, blob in blobs.items()))
