"""What every layer is: a small module made from its prototxt entry."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.messages import Message, pb

Shape = tuple[int, ...]
# How many bottoms or tops a layer takes: (least, most), where None is no limit.
Count = tuple[int, int | None]

MAX_BLOB_VALUES = 2**31 - 1  # Caffe's own limit


class Layer(nn.Module):
    """Subclasses write `forward`, and `setup` if they have settings to check or weights to declare.

    `forward` takes one tensor for each bottom and returns a tensor, or a tuple with one for each top. It must leave
    its arguments as they are. Autograd gives its gradient and torch.onnx its export. A fault of the user's is a CaffeCompatError;
    the network adds the file, line and layer. `self.training` is the layer's phase.
    """

    bottoms: ClassVar[Count] = (1, 1)
    tops: ClassVar[Count] = (1, 1)
    # The loss weight of the first top where the prototxt gives none.
    default_loss_weight: ClassVar[float] = 0.0

    def __init__(self, spec: Message) -> None:
        super().__init__()
        self.spec = spec
        self.blobs = nn.ParameterList()
        self.fillers: list[Message] = []
        # Indices of the blobs that hold statistics, which no solver may update.
        self.statistics: set[int] = set()

    def setup(self, *bottoms: Shape) -> None:
        """Check the settings and call `add_blob`, once, given the bottoms' declared shapes."""

    def add_blob(self, shape: Sequence[int], filler: Message | float = 0.0, learned: bool = True) -> None:
        """Declare the next of `self.blobs`, in caffemodel order, with a FillerParameter or a constant to start from."""
        if math.prod(shape) > MAX_BLOB_VALUES:
            raise CaffeCompatError(f"weights of shape {show_shape(shape)} are over the limit of {MAX_BLOB_VALUES:,}")
        if not learned:
            self.statistics.add(len(self.blobs))
        self.blobs.append(nn.Parameter(torch.empty(tuple(shape)), requires_grad=learned))
        self.fillers.append(pb.FillerParameter(value=filler) if isinstance(filler, int | float) else filler)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        """By default `forward` is run on tensors without values. Override this if shapes depend on values."""
        state = {name: torch.empty_like(value, device="meta") for name, value in self.state_dict().items()}
        empty = tuple(torch.empty(shape, device="meta") for shape in bottoms)
        with torch.no_grad():
            tops = torch.func.functional_call(self, state, empty, tie_weights=False) if state else self(*empty)
        return [tuple(top.shape) for top in as_tuple(tops)]

    forward: Callable[..., Any]


class Source(Layer):
    """A layer without bottoms whose tops are the network's inputs: the caller or a data loader supplies them."""

    bottoms = (0, 0)
    tops = (1, None)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        """The shapes to build with when the caller gives none."""
        raise NotImplementedError


def as_tuple(tops: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (tops,) if isinstance(tops, Tensor) else tuple(tops)


def show_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def canonical_axis(axis: int, rank: int) -> int:
    """An axis counted from the front, where the prototxt may count from the back."""
    if not -rank <= axis < rank:
        raise CaffeCompatError(f"axis {axis} does not exist in a blob with {rank} axes")
    return axis % rank


def require_same_shapes(*blobs: Tensor) -> None:
    """Caffe never broadcasts where torch silently would."""
    if any(blob.shape != blobs[0].shape for blob in blobs[1:]):
        raise CaffeCompatError(f"the bottoms' shapes differ: {', '.join(show_shape(blob.shape) for blob in blobs)}")
