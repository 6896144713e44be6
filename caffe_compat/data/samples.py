"""What a data layer is to the loader: a numbered collection of samples."""

from collections.abc import Sequence
from importlib import import_module

import numpy as np
from numpy.typing import ArrayLike

from caffe_compat.media import Array
from caffe_compat.schema.messages import Message


class Samples:
    """One data layer's samples. `layer` is its LayerParameter, and `net` holds the layers of its phase.

    Each is a pure function of its index and a generator, so a run resumes exactly and any process can make any batch.
    """

    batch_size = 1
    shuffle = False
    # Up to this many samples are skipped at the start.
    random_skip = 0
    # False if the samples may change between steps, so that they must be read when they are needed.
    reads_ahead = True

    def __init__(self, layer: Message, net: Message) -> None:
        self.layer = layer
        self.net = net

    def __len__(self) -> int:
        raise NotImplementedError

    def sample(self, index: int, rng: np.random.Generator) -> Sequence[Array]:
        """One array for each top, without the batch axis. Small types travel fastest; the device casts them."""
        raise NotImplementedError

    def top(self, name: str, index: int, seed: int) -> Array:
        """One top of one sample."""
        return self.sample(index, np.random.default_rng(seed))[list(self.layer.top).index(name)]

    def trimmed(self, batch: int, sample: Sequence[Array]) -> Sequence[Array]:
        """A sample as the batch of that number takes it."""
        return sample

    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of one sample, to build the network with. Later ones may differ."""
        return [np.shape(array) for array in self.sample(0, np.random.default_rng(0))]

    def normalization(self) -> dict[str, tuple[ArrayLike, ArrayLike]]:
        """For tops that need it, the `mean` and `scale` of `(sample - mean) * scale`, which the device works out."""
        return {}

    def check(self) -> None:
        """Raise if the data would spoil a training run. Called once, before the first step."""

    def describe(self, index: int) -> str:
        """A sample as errors name it."""
        return f"sample {index}"


# By layer type, the module and the class that read its data. Each is imported only when it is needed.
_READERS = {
    "Data": ("databases", "DatabaseSamples"),
    "HDF5Data": ("databases", "HDF5Samples"),
    "MemoryData": ("databases", "MemorySamples"),
    "ImageData": ("image_lists", "ImageSamples"),
    "ImageLabelmapData": ("image_lists", "BoundarySamples"),
    "DenseImageData": ("image_lists", "ClassMapSamples"),
    "SceneData": ("scene_data", "SceneSamples"),
}


def samples_class(type_name: str) -> type[Samples] | None:
    """None for a type that reads no data."""
    module, name = _READERS.get(type_name, ("", ""))
    return getattr(import_module(f"caffe_compat.data.{module}"), name) if module else None


def spread(count: int, most: int) -> list[int]:
    """All indices below `count`, or `most` of them at even steps."""
    return [step * count // min(count, most) for step in range(min(count, most))]
