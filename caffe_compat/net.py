"""A parsed network as a torch.nn.Module."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from caffe_compat.errors import CaffeCompatError, listing, located, suggest
from caffe_compat.layers import Layer
from caffe_compat.layers.base import MAX_BLOB_VALUES, Shape, Source, as_tuple, show_shape
from caffe_compat.layers.fillers import check_filler, fill
from caffe_compat.layers.registry import create_layer, require_known_types
from caffe_compat.schema.definition import Definition
from caffe_compat.schema.geometry import Alignment
from caffe_compat.schema.messages import Message, describe, pb
from caffe_compat.schema.state import active_layers, net_state

MAX_WEIGHT_VALUES = 2**30


@dataclass(frozen=True)
class Step:
    """One layer with its wiring as plain values, which are much quicker to read than its message."""

    layer: Layer
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    # Bottoms that get no gradient through this layer.
    blocked: frozenset[int]
    loss_weights: tuple[float, ...]
    # At the input shapes that the network was built with.
    bottom_shapes: tuple[Shape, ...]
    top_shapes: tuple[Shape, ...]


@dataclass
class Param:
    """One blob of weights, listed once however many layers share it. `layer` is its first user."""

    layer: Layer
    index: int
    lr_mult: float
    decay_mult: float

    @property
    def tensor(self) -> nn.Parameter:
        blob: nn.Parameter = self.layer.blobs[self.index]
        return blob


class Net(nn.Module):
    """`net(data=x)` or `net({"odd/name": x})` gives the output blobs by Caffe name.

    The tops of Input and data layers are the inputs. Weights are left unset with `fill=False`, for a caller that is
    about to load them.
    """

    def __init__(
        self,
        definition: Definition,
        phase: str | None = "test",
        level: int | None = None,
        stages: Iterable[str] = (),
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        fill: bool = True,
    ) -> None:
        super().__init__()
        self.definition = definition
        self.state = net_state(definition.proto, phase, level, stages)
        self.training = self.state.phase == pb.TRAIN
        self.layers = nn.ModuleList()
        self.steps: list[Step] = []
        # In Caffe's order, which a solverstate's history follows.
        self.params: list[Param] = []
        self.inputs: dict[str, Shape] = {}
        self.shapes: dict[str, Shape] = {}
        self.alignment = Alignment()
        self._shared: dict[str, Param] = {}
        self._plans: dict[tuple[tuple[str, ...], bool], list[tuple[Step, list[str]]]] = {}
        self._build({name: tuple(shape) for name, shape in (input_shapes or {}).items()})
        if fill:
            self.fill()

    def _build(self, input_shapes: dict[str, Shape]) -> None:
        with located(self.definition.origin):
            specs = active_layers(self.definition.proto, self.state)
            require_known_types(specs)
        unused: dict[str, bool] = {}
        weight_values = 0
        for spec in specs:
            with self.blaming(spec):
                self._check_wiring(spec, specs)
                known = len(self.params)
                step = self._add(spec, input_shapes)
                weight_values += sum(param.tensor.numel() for param in self.params[known:])
                if weight_values > MAX_WEIGHT_VALUES:
                    raise CaffeCompatError(f"with this layer the network has over {MAX_WEIGHT_VALUES:,} weights")
            for name in step.bottoms:
                unused.pop(name, None)
            unused |= dict.fromkeys(step.tops, not isinstance(step.layer, Source))
        self._require_blobs(input_shapes, self.inputs, "input")
        # Caffe's outputs are `unused`, sorted. An input that nothing reads is no result, so ours leave it out.
        self.unused = list(unused)
        self.outputs = [name for name, computed in unused.items() if computed]

    def _check_wiring(self, spec: Message, specs: Sequence[Message]) -> None:
        for name in spec.bottom:
            if name not in self.shapes:
                if any(name in other.top and name not in other.bottom for other in specs):
                    raise CaffeCompatError(f"bottom {name!r} is made later: layers must be in order, with no cycle")
                raise CaffeCompatError(f"no earlier layer has the top {name!r}.{suggest(name, self.shapes)}")
        for name in spec.top:
            if name in self.shapes and name not in spec.bottom:
                raise CaffeCompatError(f"the top {name!r} is already made by an earlier layer")
        for field, blobs in (("propagate_down", "bottom"), ("loss_weight", "top")):
            if len(getattr(spec, field)) not in (0, len(getattr(spec, blobs)) or 1):
                raise CaffeCompatError(f"{field} needs one value for each {blobs}")

    def _add(self, spec: Message, input_shapes: dict[str, Shape]) -> Step:
        if spec.type == "AutoCrop":
            spec.crop_param.CopyFrom(pb.CropParameter(offset=self.alignment.offsets(spec)))
        layer = create_layer(spec)
        bottoms = tuple(self.shapes[name] for name in spec.bottom)
        layer.setup(*bottoms)
        self._adopt_params(layer)
        tops = _top_shapes(layer, bottoms, input_shapes)
        if isinstance(layer, Source):
            self.inputs.update(zip(spec.top, tops, strict=True))
        self.alignment.add(spec, keeps_size=bool(bottoms and tops) and bottoms[0][2:] == tops[0][2:])
        self.shapes.update(zip(spec.top, tops, strict=True))
        blocked = frozenset(index for index, allowed in enumerate(spec.propagate_down) if not allowed)
        loss_weights = tuple(spec.loss_weight) or (layer.default_loss_weight, *[0.0] * len(tops))[: len(tops)]
        self.layers.append(layer)
        self.steps.append(Step(layer, tuple(spec.bottom), tuple(spec.top), blocked, loss_weights, bottoms, tops))
        return self.steps[-1]

    def _adopt_params(self, layer: Layer) -> None:
        specs = layer.spec.param
        if len(specs) > len(layer.blobs):
            raise CaffeCompatError(f"has {len(specs)} param entries but {len(layer.blobs)} weight blobs")
        for index, filler in enumerate(layer.fillers):
            check_filler(filler)
            spec = specs[index] if index < len(specs) else pb.ParamSpec()
            param = self._shared.get(spec.name)
            if param is None:
                learned = index not in layer.statistics
                param = Param(layer, index, spec.lr_mult * learned, spec.decay_mult * learned)
                param.tensor.requires_grad_(param.lr_mult != 0)
                self.params.append(param)
                if spec.name:
                    self._shared[spec.name] = param
            elif param.tensor.shape != layer.blobs[index].shape:
                shapes = f"{show_shape(layer.blobs[index].shape)} here and {show_shape(param.tensor.shape)}"
                raise CaffeCompatError(f"the shared param {spec.name!r} is {shapes} in {param.layer.spec.name!r}")
            else:
                layer.blobs[index] = param.tensor

    def fill(self, params: Iterable[Param] | None = None, seed: int | None = None) -> None:
        """Set `params`, by default all, from their fillers."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        for param in self.params if params is None else params:
            with self.blaming(param.layer.spec):
                fill(param.tensor, param.layer.fillers[param.index], generator)

    @contextmanager
    def blaming(self, spec: Message) -> Iterator[None]:
        """Name the file, line and layer in users' errors, and in torch's complaints about shapes."""
        try:
            yield
        except (CaffeCompatError, RuntimeError, IndexError) as error:
            raise self._blamed(spec, error) from error

    def _blamed(self, spec: Message, error: Exception) -> CaffeCompatError:
        cause = str(error).partition("\n")[0]
        return CaffeCompatError(f"{self.definition.origin}: {describe(spec)}: {cause}")

    def _require_blobs(self, names: Iterable[str], known: Mapping[str, Shape], kind: str) -> None:
        for name in names:
            if name not in known:
                hint = suggest(name, known) or f" There are {listing(known)}."
                raise CaffeCompatError(f"{self.definition.origin}: no {kind} {name!r}.{hint}")

    def forward(self, inputs: Mapping[str, Tensor] | None = None, /, **named: Tensor) -> dict[str, Tensor]:
        return self.run({**(inputs or {}), **named})

    def run(self, inputs: Mapping[str, Tensor], wanted: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Any blobs by name, by default the outputs. Only the layers and inputs that they depend on are used."""
        return self._execute(inputs, tuple(self.outputs if wanted is None else wanted), with_losses=False)[0]

    def run_with_losses(
        self, inputs: Mapping[str, Tensor], wanted: Iterable[str] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """As `run`, and the terms of the loss: for each top with a loss weight, its weighted sum."""
        return self._execute(inputs, tuple(self.outputs if wanted is None else wanted), with_losses=True)

    def plan(self, wanted: Sequence[str], with_losses: bool = False) -> list[tuple[Step, list[str]]]:
        """The steps that `wanted` depends on, each with the blobs that nothing needs after it."""
        key = (tuple(wanted), with_losses)
        if key not in self._plans:
            self._require_blobs(wanted, self.shapes, "blob")
            needed, plan = set(wanted), []
            for step in reversed(self.steps):
                if needed.intersection(step.tops) or (with_losses and any(step.loss_weights)):
                    plan.append((step, [name for name in {*step.bottoms, *step.tops} if name not in needed]))
                    needed.difference_update(step.tops)
                    needed.update(step.bottoms)
            self._plans[key] = plan[::-1]
        return self._plans[key]

    def inputs_for(self, wanted: Sequence[str]) -> list[str]:
        """The inputs that those blobs depend on."""
        sources = ((step, spent) for step, spent in self.plan(wanted) if isinstance(step.layer, Source))
        return [name for step, spent in sources for name in step.tops if name not in spent]

    def run_step(self, step: Step, bottoms: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """One layer's tops."""
        if step.blocked:
            bottoms = [blob.detach() if index in step.blocked else blob for index, blob in enumerate(bottoms)]
        try:
            return as_tuple(step.layer(*bottoms))
        except (CaffeCompatError, RuntimeError, IndexError) as error:
            raise self._blamed(step.layer.spec, error) from error

    def _execute(
        self, inputs: Mapping[str, Tensor], wanted: tuple[str, ...], with_losses: bool
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        self._require_blobs(inputs, self.inputs, "input")
        blobs: dict[str, Tensor] = {}
        losses: dict[str, Tensor] = {}
        for step, spent in self.plan(wanted, with_losses):
            if isinstance(step.layer, Source):
                blobs.update({name: self._input(inputs, name) for name in step.tops if name not in spent})
                continue
            tops = self.run_step(step, [blobs[name] for name in step.bottoms])
            blobs.update(zip(step.tops, tops, strict=True))
            for name, weight in zip(step.tops, step.loss_weights, strict=True) if with_losses else ():
                if weight:
                    losses[name] = losses.get(name, 0) + weight * blobs[name].sum()
            for name in spent:
                del blobs[name]
        return {name: blobs[name] for name in wanted}, losses

    def _input(self, inputs: Mapping[str, Tensor], name: str) -> Tensor:
        if name not in inputs:
            raise CaffeCompatError(f"{self.definition.origin}: the input {name!r} was not given")
        blob = torch.as_tensor(inputs[name])
        return blob if blob.dtype in (torch.float32, torch.float16, torch.bfloat16) else blob.float()

    def infer_shapes(self, input_shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
        """Every blob's shape at other input shapes, without computing anything."""
        self._require_blobs(input_shapes, self.inputs, "input")
        given = self.inputs | {name: tuple(shape) for name, shape in input_shapes.items()}
        shapes: dict[str, Shape] = {}
        for step in self.steps:
            with self.blaming(step.layer.spec):
                tops = _top_shapes(step.layer, tuple(shapes[name] for name in step.bottoms), given)
            shapes.update(zip(step.tops, tops, strict=True))
        return shapes


def _top_shapes(layer: Layer, bottoms: tuple[Shape, ...], input_shapes: Mapping[str, Shape]) -> tuple[Shape, ...]:
    names = layer.spec.top
    given = input_shapes if isinstance(layer, Source) else {}
    tops = [()] * len(names) if given and given.keys() >= set(names) else layer.top_shapes(*bottoms)
    if len(tops) != len(names):
        raise CaffeCompatError(f"makes {len(tops)} top(s), but {len(names)} are named")
    shapes = tuple(given.get(name, shape) for name, shape in zip(names, tops, strict=True))
    for name, shape in zip(names, shapes, strict=True):
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_BLOB_VALUES:
            raise CaffeCompatError(f"{name!r} would be {show_shape(shape)}; the limit is {MAX_BLOB_VALUES:,} values")
    return shapes
