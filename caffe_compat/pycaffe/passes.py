"""Forward and backward passes over any range of layers, with Caffe's rules for what each blob then holds."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from caffe_compat.converters.weights.fitting import parameters_of
from caffe_compat.data.loader import Feed
from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, channels_last
from caffe_compat.layers.host_blob import Blob, Memory
from caffe_compat.layers.torch_ops import as_tuple
from caffe_compat.layers.weight_blob import WeightVec, syncing
from caffe_compat.net import Net, Step, laid_out
from caffe_compat.pycaffe import process
from caffe_compat.pycaffe.wiring import Node, wire
from caffe_compat.schema.shapes import Shape
from caffe_compat.training.iteration import arithmetic

logger = logging.getLogger(__name__)


@dataclass
class _Record:
    """A layer's forward pass, ready for autograd."""

    bottoms: list[Tensor]
    # Stand-ins for the parameters. Graphs that outlive a call must not hold the parameters themselves, as that would
    # tie their gradients to this call's CUDA stream, and a solver could then not record its iterations.
    weights: list[Tensor]
    tops: tuple[Tensor, ...]


class Passes:
    """The module moves to the device that scripts choose if it `follows_mode`."""

    def __init__(self, module: Net, feed: Feed, follows_mode: bool = True) -> None:
        self.module, self.feed, self._follows_mode = module, feed, follows_mode
        self.nodes = wire(module)
        self.layer_weights = _layer_weights(self.nodes)
        self.weights = [blob for blobs in self.layer_weights.values() for blob in blobs.weights]
        self.blobs: dict[str, Blob] = {}
        # By position, the last forward pass of each layer that has a backward pass. None where that is out of date.
        self._records: dict[int, _Record | None] = {}
        self._device = feed.device
        self._warned = False
        # The inputs' shapes at the last `reshape`, if no layer has run since.
        self.reshaped_for: list[Shape] | None = None
        for node in self.nodes:
            for index, name in enumerate(node.tops):
                shape = node.step.top_shapes[index] if node.step else self.blobs[node.bottoms[0]].shape
                blob = self.blobs.setdefault(name, Blob(shape))
                if node.step is None:
                    blob.values = self.blobs[node.bottoms[0]].values
            self._seed_losses(node)
            if node.step and (constants := node.step.layer.constant_tops()):
                self._keep_constants(node.step, constants)

    def _keep_constants(self, step: Step, constants: Mapping[str, float]) -> None:
        """As in Caffe, constant tops are filled only once, so scripts can use them as inputs."""
        for name, value in constants.items():
            self.blobs[name].assign(torch.full(self.blobs[name].shape, value))

        def restore(layer: nn.Module, bottoms: Any, tops: Any) -> tuple[Tensor, ...]:
            pairs = zip(step.tops, as_tuple(tops), strict=True)
            return tuple(self._values(name).to(top.device) if name in constants else top for name, top in pairs)

        step.layer.register_forward_hook(restore)

    def syncing_weights(self) -> AbstractContextManager[None]:
        return syncing(self.weights)

    def outdate_records(self) -> None:
        """For when someone else has run the module, so that `backward` cannot use an older pass."""
        self._records = dict.fromkeys(range(len(self.nodes)))

    def given_inputs(self) -> dict[str, Tensor]:
        """The values of the inputs that no data layer supplies."""
        return {name: self._values(name) for name in self.module.inputs if name not in self.feed.shapes}

    @contextmanager
    def mirroring(self) -> Iterator[None]:
        """Meanwhile the blobs show what others compute with the module."""

        def show(names: tuple[str, ...], layer: nn.Module, bottoms: tuple[Tensor, ...], tops: Any) -> None:
            for name, tensor in zip(names, (*bottoms, *as_tuple(tops)), strict=True):
                self.blobs[name].assign(tensor.float())

        with ExitStack() as hooks:
            for step in self.module.steps:
                hooks.enter_context(step.layer.register_forward_hook(partial(show, (*step.bottoms, *step.tops))))
            yield

    def reshape(self) -> None:
        for node in self.nodes:
            bottoms = [self.blobs[name].shape for name in node.bottoms + node.sizes]
            if node.step is None:
                shapes = bottoms * len(node.tops)
            elif node.step.layer.is_source or node.step.layer.constant_tops():
                continue
            else:
                with self.module.blaming(node.step.layer.spec):
                    shapes = node.step.layer.top_shapes(*bottoms)
            for name, shape in zip(node.tops, shapes, strict=True):
                self.blobs[name].reshape(*shape)
            self._seed_losses(node)
        self.reshaped_for = [self.blobs[name].shape for name in self.module.inputs]

    def forward(self, start: int, end: int) -> float:
        """Gives the loss of those layers."""
        self._follow_mode()
        loss, batch, self.reshaped_for = 0.0, dict[str, Tensor](), None
        with self.syncing_weights(), arithmetic("exact", self._device):
            for position in range(start, end + 1):
                node = self.nodes[position]
                shapes = [self.blobs[name].shape for name in node.tops]
                if node.tops and node.tops[0] in self.feed.shapes and not node.bottoms:
                    batch = batch or next(self.feed)
                    for name in node.tops:
                        self.blobs[name].assign(batch[name])
                else:
                    self._forward_layer(position, node)
                if shapes != [self.blobs[name].shape for name in node.tops]:
                    self._seed_losses(node)
                weighted = zip(node.tops, node.loss_weights, strict=True)
                loss += sum(weight * float(self._values(name).sum()) for name, weight in weighted if weight)
        return loss

    def _follow_mode(self) -> None:
        if self._follows_mode and (device := process.current_device()) != self._device:
            with self.syncing_weights():
                self.module.to(device)
            self._device = device
            if self._records:
                self.outdate_records()

    def recompute(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every blob that a forward pass of `inputs` gives. The blobs stay as they are."""
        with torch.no_grad():
            return self.module.run(laid_out(inputs), self.module.shapes)

    def _forward_layer(self, position: int, node: Node) -> None:
        if node.step is None:
            for name in node.tops:
                self.blobs[name].shape = self.blobs[node.bottoms[0]].shape
        elif not node.step.layer.is_source:
            self._records[position] = None
            if node.has_backward and not node.step.layer.numpy_layer():
                record = self._records[position] = self._record(node, on_copies=False)
                tops = record.tops
            else:
                with torch.no_grad():
                    tops = self.module.run_step(node.step, self._bottoms(node))
            for name, top in zip(node.tops, tops, strict=True):
                self.blobs[name].assign(top.float())

    def _bottoms(self, node: Node) -> list[Tensor]:
        bottoms = [self._values(name) for name in node.bottoms + node.sizes]
        return [channels_last(x) for x in bottoms] if node.step and node.step.layer.convolves() else bottoms

    def _record(self, node: Node, on_copies: bool) -> _Record:
        """Run a layer with autograd. `on_copies` of its weights, it leaves its statistics as they are."""
        assert node.step
        layer, bottoms = node.step.layer, self._bottoms(node)
        for index, propagates in enumerate(node.propagates):
            bottoms[index] = bottoms[index].detach().requires_grad_(propagates)
        aliases = {
            weights: (weights.data.clone() if on_copies else weights.data).requires_grad_(weights.requires_grad)
            for weights in layer.parameters()
        }
        named = {name: aliases[weights] for name, weights in layer.named_parameters()}
        with torch.enable_grad(), self.module.blaming(layer.spec):
            tops = as_tuple(functional_call(layer, named, tuple(bottoms)) if named else layer(*bottoms))
        return _Record(bottoms[: len(node.bottoms)], [aliases[weights] for weights in parameters_of(layer)], tops)

    def backward(self, start: int, end: int) -> None:
        """A bottom's gradient is replaced, and a weight's is added to."""
        positions = [position for position in range(start, end - 1, -1) if self.nodes[position].has_backward]
        if not positions and not self._warned:
            self._warned = True
            logger.warning(
                "%s: as in Caffe, backward computes nothing without a loss or `force_backward: true` in the prototxt",
                self.module.definition.origin,
            )
        self._follow_mode()
        with self.syncing_weights(), arithmetic("exact", self._device):
            for position in positions:
                self._backward_layer(position, self.nodes[position])

    def _backward_layer(self, position: int, node: Node) -> None:
        arriving = [self._gradients(self.blobs[name]) for name in node.tops]
        if node.step is None:
            self.blobs[node.bottoms[0]].gradients.write(sum(arriving[1:], arriving[0]))
            return
        if layer := node.step.layer.numpy_layer():
            saved = [self._values(name) for name in node.bottoms + node.tops]
            with self.module.blaming(layer.spec):
                found = layer.run_backward(saved, arriving, node.propagates)
        else:
            found = self._differentiate(position, node, arriving)
        for name, gradient in zip(node.bottoms, found, strict=True):
            if gradient is not None:
                self.blobs[name].gradients.write(gradient)

    def _differentiate(self, position: int, node: Node, arriving: list[Tensor]) -> list[Tensor | None]:
        """Adds to the weights' gradients, and gives those of the bottoms that get one."""
        assert node.step
        in_place = not set(node.bottoms).isdisjoint(node.tops)
        if position not in self._records and node.step.layer.can_rerun(in_place):
            record: _Record | None = self._record(node, on_copies=True)
        else:
            record = self._records.get(position)
        with self.module.blaming(node.step.layer.spec):
            if record is None:
                raise CaffeCompatError("call forward before backward")
            wanted = list(dict.fromkeys(x for x in (*record.bottoms, *record.weights) if x.requires_grad))
            live = [(top, gradient) for top, gradient in zip(record.tops, arriving, strict=True) if top.requires_grad]
            if live and wanted:
                outputs, gradients = zip(*live, strict=True)
                results = torch.autograd.grad(outputs, wanted, gradients, retain_graph=True, materialize_grads=True)
            else:
                results = tuple(map(torch.zeros_like, wanted))
        found = dict(zip(wanted, results, strict=True))
        for blob, weights in zip(self.layer_weights[node.step.layer], record.weights, strict=True):
            if weights in found:
                blob.gradients.write(self._gradients(blob) + found.pop(weights).reshape(blob.shape))
        return [found.get(bottom) for bottom in record.bottoms]

    def _values(self, name: str) -> Tensor:
        return self.blobs[name].values.read(self.blobs[name].shape, self._device)

    def _gradients(self, blob: Blob) -> Tensor:
        return blob.gradients.read(blob.shape, self._device)

    def _seed_losses(self, node: Node) -> None:
        for name, weight in zip(node.tops, node.loss_weights, strict=True):
            if weight:
                self.blobs[name].gradients.write(torch.full(self.blobs[name].shape, weight))


def _layer_weights(nodes: list[Node]) -> dict[Layer, WeightVec]:
    """Layers that share weights share their gradients too."""
    layers = [node.step.layer for node in nodes if node.step]
    found = {layer: host.host_blobs if (host := layer.numpy_layer()) else WeightVec(layer) for layer in layers}
    gradients: dict[Tensor, Memory] = {}
    for layer, blobs in found.items():
        for blob, tensor in zip(blobs, parameters_of(layer), strict=True):
            blob.gradients = gradients.setdefault(tensor, blob.gradients)
    return found
