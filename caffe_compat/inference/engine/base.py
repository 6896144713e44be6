"""What every back end offers."""

from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from caffe_compat.schema.signature import Blobs, Shape, Signature

Precision = Literal["exact", "fast"]
Results = dict[str, NDArray[np.float32]]


class Engine(ABC):
    """A network that is ready to run. Several threads may call one engine at once."""

    signature: Signature
    # "cpu" or "cuda:N".
    device: str
    # In words, such as "ONNX Runtime, int8".
    description: str

    @abstractmethod
    def __call__(self, blobs: Blobs) -> Results:
        """The outputs for preprocessed inputs, which have a batch axis and any numeric type and memory order."""

    def batch_size(self, shape: Shape) -> int:
        """How many inputs of this shape, given without the batch axis, are best run together."""
        return 1
