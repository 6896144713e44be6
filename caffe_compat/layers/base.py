"""What every layer is: a small module made from its prototxt entry."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.custom import own_settings
from caffe_compat.schema.messages import Message, pb

Shape = tuple[int, ...]
# How many bottoms or tops a layer takes: (least, most), where None is no limit.
Count = tuple[int, int | None]

MAX_BLOB_VALUES = 2**31 - 1  # Caffe's own limit
MAX_AXES = 32  # likewise


class Blobs(nn.ParameterList):
    """A layer's weights in caffemodel order. One that is shared under another shape is seen in the layer's own."""

    def __init__(self) -> None:
        super().__init__()
        self.seen_as: dict[int, Shape] = {}

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        blob = super().__getitem__(index)
        return blob.reshape(self.seen_as[index]) if index in self.seen_as else blob


class Layer(nn.Module):
    """Subclasses write `forward`, and `setup` if they have settings to check or weights to declare.

    `forward` takes one tensor for each bottom and returns a tensor, or a tuple with one for each top. It must leave
    its arguments as they are. Autograd gives its gradient and torch.onnx its export. A fault of the user's is a
    CaffeCompatError; the network adds the file, line and layer. `self.training` is the layer's phase.
    """

    bottoms: ClassVar[Count] = (1, 1)
    tops: ClassVar[Count] = (1, 1)
    # The loss weight of the first top where the prototxt gives none.
    default_loss_weight: ClassVar[float] = 0.0
    # Whether the tops' sizes depend on values. `top_shapes` then only gives an example.
    sizes_vary: ClassVar[bool] = False

    def __init__(self, spec: Message) -> None:
        super().__init__()
        self.spec = spec
        self.blobs = Blobs()
        self.fillers: list[Message | Tensor] = []
        # Indices of the blobs that hold statistics, which no solver may update.
        self.statistics: set[int] = set()

    def setup(self, *bottoms: Shape) -> None:
        """Check the settings and call `add_blob`, once, given the bottoms' declared shapes."""

    def settings(self) -> dict[str, Any]:
        """What the layer's `..._param` blocks say, as plain values. The schema need not know those blocks."""
        return own_settings(self.spec)

    def add_blob(self, shape: Sequence[int], filler: Message | Tensor | float = 0.0, learned: bool = True) -> None:
        """Declare the next of `self.blobs`, with a FillerParameter, values or a constant to start from."""
        require_sound_shape("its weights", shape)
        if not learned:
            self.statistics.add(len(self.blobs))
        self.blobs.append(nn.Parameter(torch.empty(tuple(shape)), requires_grad=learned))
        self.fillers.append(pb.FillerParameter(value=filler) if isinstance(filler, int | float) else filler)

    def share_blob(self, index: int, blob: nn.Parameter) -> None:
        """Use another layer's weights, of the same count, in place of our own."""
        if blob.shape != self.blobs[index].shape:
            self.blobs.seen_as[index] = tuple(self.blobs[index].shape)
        self.blobs[index] = blob

    def random_fillers(self) -> list[Message | Tensor]:
        """For random weights that give finite, lively results. Deploy files often name no filler, which means zeros."""
        return [
            pb.FillerParameter(type="xavier") if blob.ndim > 1 and _is_zeros(filler) else filler
            for blob, filler in zip(self.blobs, self.fillers, strict=True)
        ]

    def fit_stored(self, blobs: list[Any]) -> list[Any]:
        """A weight file's arrays for this layer, before they are compared with its blobs and copied."""
        return blobs

    def forget(self) -> None:
        """Drop whatever the layer carries from one call to the next."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        """By default `forward` is run on tensors without values. Override this if shapes depend on values."""
        return self.shapes_by_running("meta", bottoms)

    def shapes_by_running(self, device: str, bottoms: Sequence[Shape]) -> list[Shape]:
        """Runs a twin on zeros, so that neither statistics nor other threads notice."""
        held = (*self.parameters(), *self.buffers())
        stand_ins = {id(tensor): torch.zeros(tensor.shape, dtype=tensor.dtype, device=device) for tensor in held}
        twin = copy.deepcopy(self, {id(self.spec): self.spec, **stand_ins}) if held else self
        with torch.no_grad():
            tops = twin.forward(*(torch.zeros(shape, device=device) for shape in bottoms))
        return [tuple(top.shape) for top in as_tuple(tops)]

    forward: Callable[..., Any]


class SameShape(Layer):
    """A layer whose one top has the shape of its first bottom."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [bottoms[0]]


class Source(Layer):
    """A layer without bottoms whose tops are the network's inputs: the caller or a data loader supplies them."""

    bottoms = (0, 0)
    tops: ClassVar[Count] = (1, None)
    # The network's `model_info`, which the network sets.
    model_info: Message = pb.ModelInfo()

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        """The shapes to build with when the caller gives none."""
        raise NotImplementedError


class Sink(Layer):
    """A layer without tops that in Caffe writes its bottoms to a file. Here they become outputs of the network."""

    bottoms = (1, None)
    tops = (0, 0)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return []

    def forward(self, *bottoms: Tensor) -> tuple[()]:
        return ()


def _is_zeros(filler: Message | Tensor) -> bool:
    return not isinstance(filler, Tensor) and filler.type == "constant" and filler.value == 0


def constant_fillers(*values: float) -> list[Message | Tensor]:
    return [pb.FillerParameter(value=value) for value in values]


def as_tuple(tops: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (tops,) if isinstance(tops, Tensor) else tuple(tops)


def show_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def require_sound_shape(what: str, shape: Sequence[int]) -> None:
    if len(shape) > MAX_AXES or min(shape, default=1) < 1 or math.prod(shape) > MAX_BLOB_VALUES:
        limits = f"a blob has up to {MAX_AXES} axes and 1 to {MAX_BLOB_VALUES:,} values"
        raise CaffeCompatError(f"{what} would be {show_shape(shape[: MAX_AXES + 1])}; {limits}")


def canonical_axis(axis: int, rank: int) -> int:
    """An axis counted from the front, where the prototxt may count from the back."""
    if not -rank <= axis < rank:
        raise CaffeCompatError(f"axis {axis} does not exist in a blob with {rank} axes")
    return axis % rank


def require_same_shapes(*blobs: Tensor | Shape) -> None:
    """Caffe never broadcasts where torch silently would."""
    shapes = [blob.shape if isinstance(blob, Tensor) else blob for blob in blobs]
    if any(shape != shapes[0] for shape in shapes[1:]):
        raise CaffeCompatError(f"the bottoms' shapes differ: {', '.join(map(show_shape, shapes))}")


def require_pictures(*shapes: Sequence[int]) -> None:
    for shape in shapes:
        if len(shape) != 4:
            raise CaffeCompatError(f"needs blobs of four axes, NxCxHxW, not {show_shape(shape)}")


def four_axes(shape: Sequence[int]) -> Shape:
    """Older layers see every blob as NxCxHxW, and give their tops that form."""
    if len(shape) > 4:
        raise CaffeCompatError(f"takes at most four axes, not {show_shape(shape)}")
    return (*shape, 1, 1, 1, 1)[:4]


def require_channels(shape: Sequence[int], channels: int, axis: int = 1) -> None:
    """The weights fix how many channels a layer takes, whatever else a later input changes."""
    if len(shape) <= axis or shape[axis] != channels:
        raise CaffeCompatError(f"its weights are for {channels} channels, but the bottom is {show_shape(shape)}")


def require_positive(settings: Message, *names: str) -> None:
    for name in names:
        if not getattr(settings, name) > 0:
            raise CaffeCompatError(f"{name} must be above 0, not {getattr(settings, name):g}")


def refuse_fields(settings: Message, *names: str) -> None:
    """Stop at an option that is set and that this layer cannot honour."""
    for field, value in settings.ListFields():
        if field.name in names and value != field.default_value:
            raise CaffeCompatError(f"{field.name} is not supported in this layer")


def plus_tiny(x: Tensor, eps: float) -> Tensor:
    """x + eps. torch.onnx's optimiser takes a constant below 1e-8 for zero, so an export adds it at a larger scale."""
    return (x * 2.0**20 + eps * 2.0**20) / 2.0**20 if torch.compiler.is_exporting() and 0 < eps < 1e-7 else x + eps


def channels_last(x: Tensor) -> Tensor:
    """Pictures in the memory order that convolves and pools fastest. The layers after them keep it."""
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def can_inspect(blob: Tensor) -> bool:
    """Whether values may be read for a check: not while tracing, and not on a GPU, which it would stall."""
    return blob.device.type == "cpu" and not torch.compiler.is_compiling()
