"""What every layer is: a small module made from its prototxt entry."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops import Conv, Opaque
from caffe_compat.graph.symbols import Symbol, record
from caffe_compat.layers.statistics_meter import StatisticsMeter
from caffe_compat.layers.torch_ops import Value, as_tuple
from caffe_compat.schema.custom import own_settings
from caffe_compat.schema.geometry import INPUT_GRIDS, Grids
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.shapes import Shape, require_sound_shape

if TYPE_CHECKING:
    from caffe_compat.layers.python import Python

# How many bottoms or tops a layer takes: (least, most), where None is no limit.
Count = tuple[int, int | None]
# Asks other kernels to run a float32 convolution with its gradients. They may decline with None.
Offer = Callable[[Conv, Tensor], Tensor | None]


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

    All that other code needs to know of a layer, the layer declares here.
    """

    bottoms: ClassVar[Count] = (1, 1)
    tops: ClassVar[Count] = (1, 1)
    # The loss weight of the first top where the prototxt gives none.
    default_loss_weight: ClassVar[float] = 0.0
    # Whether the tops' sizes depend on values. `top_shapes` then only gives an example.
    sizes_vary: ClassVar[bool] = False
    # Whether it computes in torch alone, as tracing it for ONNX needs.
    traceable: ClassVar[bool] = True
    # Whether all its code is this package's, so that a cached conversion cannot go stale. Registering sets this.
    built_in: ClassVar[bool] = False
    # Whether it reads blocks that the schema lacks, through `settings`. For other layers they are an error.
    custom_settings: ClassVar[bool] = False
    # Whether its tops are the network's inputs, which the caller or a data loader supplies.
    is_source: ClassVar[bool] = False
    # Whether the prototxt leaves its first top's channels, or its size, to the data.
    guesses_channels = guesses_size = False
    # Whether its bottoms are outputs of the network: "always", or "if there is no other".
    shows_bottoms: ClassVar[str] = "never"
    # How many of its bottoms Caffe lists, if further ones only give a size.
    listed_bottoms: ClassVar[int | None] = None
    # What its top keeps of its first bottom: "zeros" if zeros stay zeros, "values" if values also keep their meaning.
    preserves: ClassVar[str] = ""
    # Whether its first blob holds a filter for each output, and its second, if any, a bias.
    has_filters: ClassVar[bool] = False
    # Whether, as a loss, it skips every label but 0 and 1.
    binary_labels: ClassVar[bool] = False
    # Whether each of an iteration's passes replaces its blobs' gradients, where other layers add to theirs.
    overwrites_gradients: ClassVar[bool] = False
    # Whether `grow` sets its blobs, in place of gradient descent.
    is_grown: ClassVar[bool] = False
    # The network's `model_info`, which the network sets.
    model_info: Message = pb.ModelInfo()

    def __init__(self, spec: Message) -> None:
        super().__init__()
        self.spec = spec
        self.blobs = Blobs()
        self.fillers: list[Message | Tensor] = []
        # Indices of the blobs that hold statistics, which no solver may update.
        self.statistics: set[int] = set()

    def connect(self, blobs: Mapping[str, Symbol]) -> None:
        """Before `setup`: complete `self.spec` with what follows from the blobs that earlier layers have made."""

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
        """Fillers for seeded weights. Deploy files often name none, which would mean zeros."""
        return [
            pb.FillerParameter(type="xavier") if blob.ndim > 1 and _is_zeros(filler) else filler
            for blob, filler in zip(self.blobs, self.fillers, strict=True)
        ]

    def fit_stored(self, blobs: list[Any]) -> list[Any]:
        """A weight file's arrays for this layer, before they are compared with its blobs and copied."""
        return blobs

    def ignores_stored(self, blobs: list[Any]) -> bool:
        """Whether a weight file's arrays hold statistics that would have no effect, for lack of a counter."""
        return False

    def replace_frozen_zeros(self) -> bool:
        """Before training, if its first blob is frozen at zero: set the values that were meant, and say if it did."""
        return False

    def grow(self, batches: Iterable[tuple[Tensor, ...]], seed: int) -> None:
        """Set the blobs of a layer that `is_grown`. `batches` yields its bottoms, once."""
        raise NotImplementedError

    def statistics_meter(self) -> StatisticsMeter | None:
        """A new meter, if it normalises by its batch and its blobs for inference are to be measured."""
        return None

    def known_labels(self, *bottoms: Shape) -> tuple[int, int | None] | None:
        """For a loss that takes class numbers and class weights: the number of classes, and the label that it skips."""
        return None

    def convolves(self) -> bool:
        """Whether its filters slide over its bottom."""
        return self.has_filters and self.blobs[0].ndim > 2

    def constant_tops(self) -> dict[str, float]:
        """The tops that Caffe fills only once, each with its value."""
        return {}

    def can_rerun(self, in_place: bool) -> bool:
        """Whether running it on what its bottoms hold after a forward pass gives that pass's gradient."""
        return not in_place

    def numpy_layer(self) -> Python | None:
        """Itself, if a user's object computes its passes on NumPy arrays."""
        return None

    def forget(self) -> None:
        """Drop whatever the layer carries from one call to the next."""

    def lowers(self) -> bool:
        """Whether `forward` is written in graph operations, so that it takes symbols as well as tensors."""
        return False

    def can_replay(self) -> bool:
        """Whether a CUDA graph may stand in for `forward`: a replay repeats its kernels, but none of its Python."""
        return self.built_in and self.traceable and not self.sizes_vary

    def is_repeatable(self) -> bool:
        """Whether running it again gives the same values and changes nothing."""
        return self.built_in and not self.training

    def makes_data(self) -> bool:
        """Whether it reads samples by itself. For deployment its tops then become inputs."""
        return False

    def absorbs(self, following: Sequence[Layer]) -> int:
        """How many of the layers that follow it in a chain `forward_with` can compute too."""
        return 0

    def forward_with(self, following: Sequence[Layer], x: Tensor) -> Tensor:
        raise NotImplementedError

    def gain_and_shift(self) -> tuple[Tensor, Tensor] | None:
        """For a normalisation by stored statistics, what it does to each channel."""
        return None

    def weights_needed(self, *bottoms: Shape) -> int:
        """If the size of its first blob depends on the picture's, that size for those bottoms; otherwise 0."""
        return 0

    def scales_channels(self) -> int:
        """If all it does is to scale and shift each channel by its blobs, the number of channels; otherwise 0."""
        return 0

    def remark(self) -> str:
        """What `check` should say of it."""
        return ""

    def tune_for_cpu_training(self, offer: Offer) -> None:
        """Take kernels with quicker gradients, which may round differently."""

    def as_bvlc(self, spec: Message, bottoms: Sequence[Shape]) -> list[Message]:
        """Layers that compute the same in stock Caffe, as far as there are any. `spec` is a copy, to change at will."""
        return [spec]

    def symbolic(self, *bottoms: Symbol) -> tuple[Symbol, ...]:
        """The tops, with the operations that make them."""
        return as_tuple(self.forward(*bottoms)) if self.lowers() else tuple(record(Opaque(self), *bottoms))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        """By default `forward` is run without values. Override this if shapes depend on values."""
        if self.lowers():
            return [top.shape for top in self.symbolic(*map(Symbol, bottoms))]
        return self.shapes_by_running("meta", bottoms)

    def top_grids(self, bottoms: Sequence[tuple[Shape, Grids]], top: Shape) -> Grids:
        """Where a top's pixels lie, if the layer does not lower. By default on its first bottom's, or nowhere known."""
        if not bottoms:
            return INPUT_GRIDS
        return bottoms[0][1] if bottoms[0][0][2:] == top[2:] else None

    def shapes_by_running(self, device: str, bottoms: Sequence[Shape]) -> list[Shape]:
        """Runs a twin on zeros, so that neither statistics nor other threads notice."""
        held = (*self.parameters(), *self.buffers())
        stand_ins = {id(tensor): torch.zeros(tensor.shape, dtype=tensor.dtype, device=device) for tensor in held}
        twin = copy.deepcopy(self, {id(self.spec): self.spec, **stand_ins}) if held else self
        with torch.no_grad():
            tops = twin.forward(*(torch.zeros(shape, device=device) for shape in bottoms))
        return [tuple(top.shape) for top in as_tuple(tops)]

    forward: Callable[..., Any]


class GraphLayer(Layer):
    """A layer whose `forward` uses only `apply` and arithmetic.

    That one definition gives its shapes, geometry, gradient and ONNX form, and runs on every back end.
    """

    def lowers(self) -> bool:
        return True


class Source(Layer):
    """A layer without bottoms whose tops are the network's inputs: the caller or a data loader supplies them."""

    bottoms = (0, 0)
    tops: ClassVar[Count] = (1, None)
    is_source = True

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        """The shapes to build with when the caller gives none."""
        raise NotImplementedError


class Sink(GraphLayer):
    """A layer without tops."""

    bottoms = (1, None)
    tops = (0, 0)

    def forward(self, *bottoms: Value) -> tuple[()]:
        return ()


def _is_zeros(filler: Message | Tensor) -> bool:
    return not isinstance(filler, Tensor) and filler.type == "constant" and filler.value == 0


def constant_fillers(*values: float) -> list[Message | Tensor]:
    return [pb.FillerParameter(value=value) for value in values]


def stock_layer(name: str, kind: str, bottoms: Sequence[str], tops: Sequence[str] = (), **blocks: object) -> Message:
    """An entry for `as_bvlc`. Its top has its name, unless `tops` are given."""
    return pb.LayerParameter(name=name, type=kind, bottom=bottoms, top=tops or [name], **blocks)


def require_positive(settings: Message, *names: str) -> None:
    for name in names:
        if not getattr(settings, name) > 0:
            raise CaffeCompatError(f"{name} must be above 0, not {getattr(settings, name):g}")


def refuse_fields(settings: Message, *names: str) -> None:
    """Stop at an option that is set and that this layer cannot honour."""
    for field, value in settings.ListFields():
        if field.name in names and value != field.default_value:
            raise CaffeCompatError(f"{field.name} is not supported in this layer")


def channels_last(x: Tensor) -> Tensor:
    """Pictures in the memory order that convolves and pools fastest. The layers after them keep it."""
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def can_inspect(blob: Tensor) -> bool:
    """Whether values may be read for a check: not while tracing, and not on a GPU, which it would stall."""
    return blob.device.type == "cpu" and not torch.compiler.is_compiling()
