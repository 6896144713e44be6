"""Forward and backward passes over any range of layers, with Caffe's rules for what each blob then holds."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from caffe_compat.converters.fitting import parameters_of
from caffe_compat.data.loader import Feed
from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Shape, Source, as_tuple, channels_last
from caffe_compat.layers.host_blob import Blob
from caffe_compat.net import Net, laid_out
from caffe_compat.pycaffe import process
from caffe_compat.pycaffe.weight_blob import WeightBlob
from caffe_compat.pycaffe.wiring import Node, wire
from caffe_compat.training.iteration import arithmetic

logger = logging.getLogger(__name__)


class Passes:
    """The module moves to the device that scripts choose if it `follows_mode`. `known` are another net's weights."""

    def __init__(
        self, module: Net, feed: Feed, follows_mode: bool = True, known: Mapping[nn.Parameter, WeightBlob] | None = None
    ) -> None:
        self.module, self.feed, self._follows_mode = module, feed, follows_mode
        self.nodes = wire(module)
        self.weights = {p.tensor: (known or {}).get(p.tensor) or WeightBlob(p.tensor) for p in module.params}
        self.blobs: dict[str, Blob] = {}
        # For each layer that has a backward pass, the bottoms and tops of its last forward pass.
        self._records: dict[int, tuple[list[Tensor], tuple[Tensor, ...]]] = {}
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

    def weights_of(self, node: Node) -> list[WeightBlob]:
        return [self.weights[tensor] for tensor in parameters_of(node.step.layer)] if node.step else []

    def replace_weights(self, old: WeightBlob, new: WeightBlob) -> None:
        for step in self.module.steps:
            for index, tensor in enumerate(parameters_of(step.layer)):
                if tensor is old.tensor:
                    step.layer.blobs[index] = new.tensor
        self.weights.pop(old.tensor, None)
        self.weights[new.tensor] = new

    @contextmanager
    def syncing_weights(self) -> Iterator[None]:
        """The block sees what scripts wrote to the weights' arrays, and they see what it writes."""
        for blob in self.weights.values():
            blob.push()
        try:
            yield
        finally:
            for blob in self.weights.values():
                blob.pull()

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
            elif isinstance(node.step.layer, Source):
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
        if self._follows_mode and (device := process.current_device()) != self._device:
            self.module.to(device)
            self._device = device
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

    def recompute(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Every blob that a forward pass of `inputs` gives. The blobs stay as they are."""
        with torch.no_grad():
            return self.module.run(laid_out(inputs), self.module.shapes)

    def _forward_layer(self, position: int, node: Node) -> None:
        if node.step is None:
            for name in node.tops:
                self.blobs[name].shape = self.blobs[node.bottoms[0]].shape
        elif not isinstance(node.step.layer, Source):
            self._records.pop(position, None)
            bottoms = [self._values(name) for name in node.bottoms]
            if node.type == "Convolution":
                bottoms = [channels_last(x) for x in bottoms]
            if node.has_backward:
                bottoms = [x.detach().requires_grad_(on) for x, on in zip(bottoms, node.propagates, strict=True)]
            with torch.set_grad_enabled(node.has_backward):
                tops = self.module.run_step(node.step, bottoms + [self._values(name) for name in node.sizes])
            if node.has_backward:
                self._records[position] = bottoms, tops
            for name, top in zip(node.tops, tops, strict=True):
                self.blobs[name].assign(top.float())

    def backward(self, start: int, end: int) -> None:
        """A bottom's gradient is replaced, and a weight's is added to."""
        positions = [position for position in range(start, end - 1, -1) if self.nodes[position].has_backward]
        if not positions and not self._warned:
            self._warned = True
            logger.warning(
                "%s: as in Caffe, backward computes nothing without a loss or `force_backward: true` in the prototxt",
                self.module.definition.origin,
            )
        with self.syncing_weights(), arithmetic("exact", self._device):
            for position in positions:
                self._backward_layer(position, self.nodes[position])

    def _backward_layer(self, position: int, node: Node) -> None:
        arriving = [self._gradients(self.blobs[name]) for name in node.tops]
        if node.step is None:
            self.blobs[node.bottoms[0]].gradients.write(sum(arriving[1:], arriving[0]))
            return
        with self.module.blaming(node.step.layer.spec):
            if position not in self._records:
                raise CaffeCompatError("call forward before backward")
            bottoms, tops = self._records[position]
            wanted = {x: self.blobs[name] for x, name in zip(bottoms, node.bottoms, strict=True) if x.requires_grad}
            wanted |= {blob.tensor: blob for blob in self.weights_of(node) if blob.tensor.requires_grad}
            live = [(top, gradient) for top, gradient in zip(tops, arriving, strict=True) if top.requires_grad]
            outputs, gradients = [top for top, _ in live], [gradient for _, gradient in live]
            found = torch.autograd.grad(outputs, list(wanted), gradients, True, allow_unused=True) if live else ()
        for index, (tensor, blob) in enumerate(wanted.items()):
            gradient = found[index] if found and found[index] is not None else torch.zeros_like(tensor)
            blob.gradients.write(gradient + self._gradients(blob) if isinstance(blob, WeightBlob) else gradient)

    def _values(self, name: str) -> Tensor:
        return self.blobs[name].values.read(self.blobs[name].shape, self._device)

    def _gradients(self, blob: Blob) -> Tensor:
        return blob.gradients.read(blob.shape, self._device)

    def _seed_losses(self, node: Node) -> None:
        for name, weight in zip(node.tops, node.loss_weights, strict=True):
            if weight:
                self.blobs[name].gradients.write(torch.full(self.blobs[name].shape, weight))
