"""A parsed network as a torch.nn.Module."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Self

import torch
from torch import Tensor, nn

from caffe_compat.errors import CaffeCompatError, listing, located, suggest
from caffe_compat.graph.symbols import Symbol, calls_between
from caffe_compat.layers import Layer
from caffe_compat.layers.base import channels_last
from caffe_compat.layers.deployment import (
    can_stand_as_input,
    reads_data,
    scoring_layers,
    stand_in_for,
    with_data_layers,
)
from caffe_compat.layers.fillers import can_fill, fill
from caffe_compat.layers.params import Param, ParamTable
from caffe_compat.layers.registry import create_layer
from caffe_compat.layers.support import is_in_weight_filler, missing_in, require_supported
from caffe_compat.layers.torch_ops import as_tuple
from caffe_compat.schema.definition import Definition
from caffe_compat.schema.geometry import Grids
from caffe_compat.schema.messages import Message, describe, pb
from caffe_compat.schema.shapes import Shape, require_sound_shape, show_shape
from caffe_compat.schema.state import active_layers, net_state

__all__ = ["GuessedShapeError", "Net", "Param", "Step", "laid_out"]

logger = logging.getLogger(__name__)

# How torch and Python complain about sizes and settings that do not go together.
_LAYER_FAULTS = (CaffeCompatError, RuntimeError, IndexError, ValueError, ArithmeticError, MemoryError)
# Input values. With fewer, reordering the filters on each call costs more than channels-last saves.
_WORTH_LAYING_OUT = 100_000


class GuessedShapeError(CaffeCompatError):
    """A layer cannot be built from the shapes that stand in for data. `guesses` has all such steps so far."""

    guesses: Sequence[Step] = ()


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
    # Whether its tops are inputs of the network.
    is_input: bool
    # Its arithmetic at those shapes; a multiply-add counts as one.
    cost: int


# Steps in order, each with the blobs that nothing needs after it.
Plan = list[tuple[Step, list[str]]]


class Net(nn.Module):
    """A network as a torch.nn.Module, as `load` gives it.

    `net(data=x)` or `net({"odd/name": x})` gives the output blobs by Caffe name. Pictures are float tensors of (N, C,
    H, W), at any size that the layers allow. The tops of Input and data layers are the inputs.

    Args:
        definition: The parsed prototxt.
        phase, level, stages, input_shapes: As for `load`.
        fill: False leaves the weights unset, for a caller that is about to load them.
        deploy: Layers that would read samples by themselves become inputs too.
        lenient: For callers that read no data. A data layer that we lack then stands as an input. In the TEST phase, or
            with `deploy`, losses and evaluation layers are left out if they cannot be built. With both, a network that
            has data layers has its predictions as outputs, and not their scores.

    Attributes:
        inputs, shapes: By name, the declared shapes of the inputs and of all blobs.
        outputs: The names of the blobs that a call gives.
        layers: The modules, each with its prototxt entry as `spec` and its weights as `blobs`.

    Raises:
        CaffeCompatError: An input is missing, or a layer cannot take its bottoms. The message names the layer.
    """

    def __init__(
        self,
        definition: Definition,
        phase: str | None = "test",
        level: int | None = None,
        stages: Iterable[str] = (),
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        fill: bool = True,
        deploy: bool = False,
        lenient: bool = False,
    ) -> None:
        super().__init__()
        self.definition = definition
        self.state = net_state(definition.proto, phase, level, stages)
        self.training = self.state.phase == pb.TRAIN
        self.force_backward: bool = definition.proto.force_backward
        self._debugging: bool = definition.proto.debug_info
        self.layers = nn.ModuleList()
        self.steps: list[Step] = []
        self._table = ParamTable(self.force_backward)
        # In Caffe's order, which a solverstate's history follows.
        self.params = self._table.params
        self.inputs: dict[str, Shape] = {}
        self.shapes: dict[str, Shape] = {}
        # Where each blob's pixels lie in the input picture.
        self.grids: dict[str, Grids] = {}
        self._deploy, self._lenient = deploy, lenient
        # Losses, evaluation layers and their helpers: those that are not built, and those that no output needs.
        self.left_out: list[Message] = []
        self.pruned: list[Message] = []
        self._plans: dict[tuple[tuple[str, ...], bool], Plan] = {}
        self._chains: dict[tuple[tuple[str, ...], bool], dict[int, list[Step]]] = {}
        self._build({name: tuple(shape) for name, shape in (input_shapes or {}).items()})
        if fill:
            self.fill()

    def _build(self, input_shapes: dict[str, Shape]) -> None:
        with located(self.definition.origin):
            specs = (with_data_layers if self._lenient else active_layers)(self.definition.proto, self.state)
            scoring = scoring_layers(specs) if self._lenient and (self._deploy or not self.training) else set()
            kept = [spec for index, spec in enumerate(specs) if index not in scoring]
            require_supported([spec for spec in kept if not (self._lenient and can_stand_as_input(spec))])
        scorers = [specs[index] for index in sorted(scoring)]
        if any(any(missing_in(spec)) for spec in scorers) or not self._add_all(specs, input_shapes, scoring):
            self.left_out = scorers
            self._add_all(kept, input_shapes, set())
        self._require_blobs(input_shapes, self.inputs, "input")
        if self.left_out or (self._deploy and not self.training and any(map(reads_data, specs))):
            self.pruned = scorers
        self._find_outputs()

    def _add_all(self, specs: Sequence[Message], input_shapes: dict[str, Shape], scoring: set[int]) -> bool:
        """False, with nothing built, if a layer in `scoring` does not fit the shapes that stand in for its labels."""
        blobs: dict[str, Symbol] = {}
        for index, spec in enumerate(specs):
            with self.blaming(spec):
                self._check_wiring(spec, specs)
            try:
                with self.blaming(spec):
                    self._add(spec, blobs, input_shapes)
            except CaffeCompatError as error:
                sources = [step for step, _ in self._plan_for(spec.bottom) if step.is_input]
                guesses = [step for step in sources if _is_guess(step, input_shapes)]
                if index in scoring and any(_has_guessed_labels(step, input_shapes) for step in sources):
                    self._clear()
                    return False
                if not guesses or type(error) is not CaffeCompatError:
                    raise
                shapes = listing(f"{step.tops[0]!r} as {show_shape(step.top_shapes[0])}" for step in guesses)
                advice = f"The data's shape is not in the prototxt, and we guessed {shapes}; give it with --shape"
                explained = GuessedShapeError(f"{error}. {advice}")
                explained.guesses = [step for step in self.steps if _is_guess(step, input_shapes)]
                raise explained from error.__cause__
        return True

    def _clear(self) -> None:
        self.layers, self._table = nn.ModuleList(), ParamTable(self.force_backward)
        self.params = self._table.params
        for built in (self.steps, self.inputs, self.shapes, self.grids):
            built.clear()

    def _find_outputs(self) -> None:
        pruned = set(map(id, self.pruned))
        unused: dict[str, bool] = {}
        for step in (step for step in self.steps if id(step.layer.spec) not in pruned):
            for name in step.bottoms:
                unused.pop(name, None)
            unused |= dict.fromkeys(step.tops, not step.is_input)
        # Caffe's outputs are `unused`, sorted. An input that nothing reads is no result, so ours leave it out.
        self.unused = list(unused)
        written = dict.fromkeys(self._shown_bottoms("always"), True)
        self.outputs = [name for name, computed in (unused | written).items() if computed]
        self.outputs = self.outputs or self._shown_bottoms("if there is no other")

    def _shown_bottoms(self, when: str) -> list[str]:
        return [name for step in self.steps if step.layer.shows_bottoms == when for name in step.bottoms]

    def _check_wiring(self, spec: Message, specs: Sequence[Message]) -> None:
        for name in spec.bottom:
            if name not in self.shapes:
                if any(name in other.top and name not in other.bottom for other in specs):
                    raise CaffeCompatError(f"bottom {name!r} is made later: layers must be in order, with no cycle")
                raise CaffeCompatError(f"no earlier layer has the top {name!r}.{suggest(name, self.shapes)}")
        for name in spec.top:
            if name in self.shapes and name not in spec.bottom:
                raise CaffeCompatError(f"the top {name!r} is already made by an earlier layer")
        if len(set(spec.top)) < len(spec.top):
            raise CaffeCompatError("names the same top twice")
        for field, blobs in (("propagate_down", "bottom"), ("loss_weight", "top")):
            if len(getattr(spec, field)) not in (0, len(getattr(spec, blobs)) or 1):
                raise CaffeCompatError(f"{field} needs one value for each {blobs}")

    def _add(self, spec: Message, blobs: dict[str, Symbol], input_shapes: dict[str, Shape]) -> None:
        layer = create_layer(spec, stand_in_for(spec))
        layer.model_info = self.definition.proto.model_info
        layer.connect(blobs)
        bottoms = [blobs[name] for name in spec.bottom]
        layer.setup(*(blob.shape for blob in bottoms))
        self._table.adopt(layer)
        is_input = layer.is_source or (self._deploy and layer.makes_data())
        tops = _tops(layer, bottoms, input_shapes if is_input else None)
        for name, top in zip(spec.top, tops, strict=True):
            blobs[name], self.shapes[name], self.grids[name], top.blob = top, top.shape, top.grids, name
            if is_input:
                self.inputs[name] = top.shape
        # In Caffe, force_backward overrules propagate_down.
        blocked = (index for index, allowed in enumerate(spec.propagate_down) if not (allowed or self.force_backward))
        loss_weights = (tuple(spec.loss_weight) or (layer.default_loss_weight, *[0.0] * len(tops)))[: len(tops)]
        shapes = (tuple(blob.shape for blob in bottoms), tuple(blob.shape for blob in tops))
        cost = sum(call.cost for call in calls_between(bottoms, tops))
        step = Step(
            layer, tuple(spec.bottom), tuple(spec.top), frozenset(blocked), loss_weights, *shapes, is_input, cost
        )
        self.layers.append(layer)
        self.steps.append(step)

    def train(self, mode: bool = True) -> Self:
        """Switches the layers' phase, except where a layer's own `phase` overrules the network's."""
        super().train(mode)
        for step in self.steps:
            if step.layer.spec.phase != self.state.phase:
                step.layer.train(step.layer.spec.phase == pb.TRAIN)
        return self

    def forget(self) -> None:
        """Start recurrent layers from zeros again."""
        for step in self.steps:
            step.layer.forget()

    def fill(self, params: Iterable[Param] | None = None, seed: int | None = None) -> None:
        """Set `params`, by default all, from their fillers."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        for param in self.params if params is None else params:
            with self.blaming(param.layer.spec):
                for unknown in filter(is_in_weight_filler, param.layer.spec.unknown_field):
                    raise CaffeCompatError(f"its filler is needed, as it has no weights, but: {unknown.problem}")
                fill(param.tensor, param.layer.fillers[param.index], generator)

    def randomize(self, seed: int = 0) -> None:
        """Seeded weights for a network that has none: as `fill`, but never all zeros, and with sound statistics."""
        generator = torch.Generator().manual_seed(seed)
        for param in self.params:
            filler = param.layer.random_fillers()[param.index]
            stand_in = pb.FillerParameter(type="xavier")  # for a fork's own filler
            fill(param.tensor, filler if can_fill(filler, param.tensor.shape) else stand_in, generator)

    @contextmanager
    def blaming(self, spec: Message) -> Iterator[None]:
        """Name the file, line and layer in users' errors, and in torch's complaints about shapes."""
        try:
            yield
        except _LAYER_FAULTS as error:
            raise self._blamed(spec, error) from error

    def _blamed(self, spec: Message, error: Exception) -> CaffeCompatError:
        cause = str(error).partition("\n")[0] or type(error).__name__
        return CaffeCompatError(f"{self.definition.origin}: {describe(spec)}: {cause}")

    def _require_blobs(self, names: Iterable[str], known: Mapping[str, Shape], kind: str) -> None:
        for name in names:
            if name not in known:
                hint = suggest(name, known) or f" There are {listing(known)}."
                raise CaffeCompatError(f"{self.definition.origin}: no {kind} {name!r}.{hint}")

    def forward(self, inputs: Mapping[str, Tensor] | Tensor | None = None, /, **named: Tensor) -> dict[str, Tensor]:
        if inputs is not None and not isinstance(inputs, Mapping):
            if len(self.inputs) != 1:
                raise CaffeCompatError(f"{self.definition.origin}: give the inputs by name: {listing(self.inputs)}")
            inputs = dict.fromkeys(self.inputs, inputs)
        given = {name: torch.as_tensor(blob) for name, blob in {**(inputs or {}), **named}.items()}
        if torch.compiler.is_compiling() or sum(blob.numel() for blob in given.values()) < _WORTH_LAYING_OUT:
            return self.run(given)
        # The caller gets the usual memory order back, so that `view` works.
        return {name: top.contiguous() for name, top in self.run(laid_out(given)).items()}

    def run(self, inputs: Mapping[str, Tensor], wanted: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Any blobs by name, by default the outputs. Only the layers and inputs that they depend on are used."""
        return self._execute(inputs, tuple(self.outputs if wanted is None else wanted), with_losses=False)[0]

    def run_with_losses(
        self, inputs: Mapping[str, Tensor], wanted: Iterable[str] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """As `run`, and the terms of the loss: for each top with a loss weight, its weighted sum."""
        return self._execute(inputs, tuple(self.outputs if wanted is None else wanted), with_losses=True)

    def plan(self, wanted: Sequence[str], with_losses: bool = False) -> Plan:
        """The steps that `wanted` depends on, each with the blobs that nothing needs after it."""
        key = (tuple(wanted), with_losses)
        if key not in self._plans:
            self._require_blobs(wanted, self.shapes, "blob")
            self._plans[key] = self._plan_for(wanted, with_losses)
        return self._plans[key]

    def _plan_for(self, wanted: Sequence[str], with_losses: bool = False) -> Plan:
        needed, plan = set(wanted), []
        for step in reversed(self.steps):
            if needed.intersection(step.tops) or (with_losses and any(step.loss_weights)):
                plan.append((step, [name for name in dict.fromkeys(step.bottoms + step.tops) if name not in needed]))
                needed.difference_update(step.tops)
                needed.update(step.bottoms)
        return plan[::-1]

    def inputs_for(self, wanted: Sequence[str]) -> list[str]:
        """The inputs that those blobs depend on."""
        sources = ((step, spent) for step, spent in self.plan(wanted) if step.is_input)
        return [name for step, spent in sources for name in step.tops if name not in spent]

    def run_step(self, step: Step, bottoms: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """One layer's tops."""
        if step.blocked:
            bottoms = [blob.detach() if index in step.blocked else blob for index, blob in enumerate(bottoms)]
        try:
            return as_tuple(step.layer(*bottoms))
        except _LAYER_FAULTS as error:
            raise self._blamed(step.layer.spec, error) from error

    def _execute(
        self, inputs: Mapping[str, Tensor], wanted: tuple[str, ...], with_losses: bool
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        self._require_blobs(inputs, self.inputs, "input")
        blobs: dict[str, Tensor] = {}
        losses: dict[str, Tensor] = {}
        plan = self.plan(wanted, with_losses)
        chains = self._chains_in(wanted, with_losses) if torch.is_grad_enabled() and not self._debugging else {}
        tops: tuple[Tensor, ...] = ()
        done = 0
        for index, (step, spent) in enumerate(plan):
            if step.is_input:
                blobs.update({name: self._input(inputs, name) for name in step.tops if name not in spent})
                continue
            if index >= done:
                following = [] if index not in chains or _is_watched(step, *chains[index]) else chains[index]
                tops, absorbed = self._run_fused(step, following, [blobs[name] for name in step.bottoms])
                done = index + 1 + absorbed
            blobs.update(zip(step.tops, tops, strict=True))
            for name, weight in zip(step.tops, step.loss_weights, strict=True) if with_losses else ():
                if weight:
                    term = weight * blobs[name].sum(dtype=torch.float32)
                    losses[name] = losses[name] + term if name in losses else term
            if self._debugging:
                _log_magnitudes(step, tops)
            for name in spent:
                del blobs[name]
        return {name: blobs[name] for name in wanted}, losses

    def _run_fused(self, step: Step, following: list[Step], bottoms: list[Tensor]) -> tuple[tuple[Tensor, ...], int]:
        """The tops after as many of the following steps as the layer can compute too, which speeds training."""
        layers = [each.layer for each in following]
        if not (count := step.layer.absorbs(layers) if layers else 0):
            return self.run_step(step, bottoms), 0
        with self.blaming(step.layer.spec):
            return (step.layer.forward_with(layers[:count], *bottoms),), count

    def _chains_in(self, wanted: tuple[str, ...], with_losses: bool) -> dict[int, list[Step]]:
        """By a step's place in the plan, the next one or two if each is alone in reading the top before it."""
        key, plan = (wanted, with_losses), self.plan(wanted, with_losses)
        if key not in self._chains:
            links = {
                index: second
                for index, ((first, _), (second, spent)) in enumerate(pairwise(plan))
                if second.bottoms == first.tops
                and len(first.bottoms) == len(first.tops) == 1
                and (second.tops == first.tops or first.tops[0] in spent)
                and not (first.blocked or second.blocked or any(first.loss_weights))
            }
            self._chains[key] = {at: [links[each] for each in (at, at + 1) if each in links] for at in links}
        return self._chains[key]

    def _input(self, inputs: Mapping[str, Tensor], name: str) -> Tensor:
        if name not in inputs:
            raise CaffeCompatError(f"{self.definition.origin}: the input {name!r} was not given")
        blob = torch.as_tensor(inputs[name])
        if blob.dtype in (torch.float32, torch.float16, torch.bfloat16):
            return blob
        return blob.to(self.params[0].tensor.dtype if self.params else torch.float32)

    def infer_shapes(self, input_shapes: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
        """Every blob's shape at other input shapes, without computing anything."""
        self._require_blobs(input_shapes, self.inputs, "input")
        given = self.inputs | {name: tuple(shape) for name, shape in input_shapes.items()}
        shapes: dict[str, Shape] = {}
        for step in self.steps:
            with self.blaming(step.layer.spec):
                bottoms = [Symbol(shapes[name], None) for name in step.bottoms]
                tops = _tops(step.layer, bottoms, given if step.is_input else None)
            shapes.update(zip(step.tops, (top.shape for top in tops), strict=True))
        return shapes


def laid_out(blobs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Inputs in the memory order that the layers compute fastest."""
    return {name: channels_last(blob) for name, blob in blobs.items()}


@torch.no_grad()
def _tops(layer: Layer, bottoms: Sequence[Symbol], input_shapes: Mapping[str, Shape] | None) -> Sequence[Symbol]:
    """`input_shapes` is None unless the tops are inputs."""
    names = layer.spec.top
    if input_shapes is None:
        tops: Sequence[Symbol] = layer.symbolic(*bottoms)
    else:
        declared = [()] * len(names) if input_shapes.keys() >= set(names) else layer.top_shapes()
        tops = [
            Symbol(input_shapes.get(name, shape)) for name, shape in zip_longest(names, declared) if shape is not None
        ]
    if len(tops) != len(names):
        raise CaffeCompatError(f"makes {len(tops)} top(s), but {len(names)} are named")
    for name, top in zip(names, tops, strict=True):
        require_sound_shape(repr(name), top.shape)
    return tops


def _is_guess(source: Step, given: Mapping[str, Shape]) -> bool:
    return source.tops[0] not in given and (source.layer.guesses_size or source.layer.guesses_channels)


def _has_guessed_labels(source: Step, given: Mapping[str, Shape]) -> bool:
    """No data layer says what shape its labels have."""
    return reads_data(source.layer.spec) and not given.keys() >= set(source.tops)


def _is_watched(*steps: Step) -> bool:
    """A hook must see its layer's own bottoms and tops."""
    return any(step.layer._forward_hooks or step.layer._forward_pre_hooks for step in steps)


def _log_magnitudes(step: Step, tops: Sequence[Tensor]) -> None:
    """What `debug_info` asks for."""
    for name, top in zip(step.tops, tops, strict=True) if not torch.compiler.is_compiling() else ():
        logger.info("Layer %s, top %s: mean magnitude %g", step.layer.spec.name, name, top.detach().abs().mean())
