"""`caffe.Net`: the layers of a `caffe_compat.Net`, run one at a time between blobs that scripts can read and write."""

import logging
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch

import caffe_compat.net
from caffe_compat.converters.weights.fitting import Fit, apply_weights, weights_of
from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.converters.weights.hdf5 import write_hdf5
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.data.loader import Feed
from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.files import PathLike
from caffe_compat.layers.host_blob import Array, Blob, BlobVec
from caffe_compat.layers.python import UserLayer as Layer
from caffe_compat.layers.weight_blob import WeightBlob
from caffe_compat.models import ModelSource
from caffe_compat.pycaffe import TEST, TRAIN, process
from caffe_compat.pycaffe.calls import as_pycaffe
from caffe_compat.pycaffe.passes import Passes
from caffe_compat.pycaffe.saving import save_caffemodel
from caffe_compat.pycaffe.shortcut import Shortcut, file_digests
from caffe_compat.pycaffe.wiring import Node
from caffe_compat.schema.definition import read_definition
from caffe_compat.schema.state import net_state
from caffe_compat.schema.text import read_prototxt

__all__ = ["Layer", "Net"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LayerView:
    """An item of `net.layers`."""

    type: str
    blobs: BlobVec


class Net:
    """`Net(prototxt, phase, weights=...)`, or the older `Net(prototxt, weights, phase)`."""

    outputs: list[str]
    _shortcut: Shortcut | None = None

    def __init__(self, network_file: PathLike, *arguments: Any, **options: Any) -> None:
        if arguments and not isinstance(arguments[0], int):
            options["weights"], arguments = arguments[0], arguments[1:]
        self._open(network_file, *arguments, **options)

    def _open(
        self,
        network_file: PathLike,
        phase: int | None = None,
        level: int = 0,
        stages: Iterable[str] | None = None,
        weights: PathLike | None = None,
        dialect: str | None = None,
    ) -> None:
        if phase not in (TRAIN, TEST):
            raise CaffeCompatError(f"{network_file}: give the phase, caffe.TRAIN or caffe.TEST")
        read_prototxt(network_file)
        files = [Path(path).absolute() for path in (network_file, weights or "")]
        digests = file_digests(*files) if weights is not None and phase == TEST else None
        stored = None if weights is None else read_weights(weights)
        types = stored.types.values() if stored else ()
        definition = read_definition(network_file, dialect or process.settings.dialect, types)
        state = ("train" if phase == TRAIN else "test", level, tuple(stages or ()))
        with as_pycaffe():
            feed = Feed(definition, net_state(definition.proto, *state), seed=process.settings.seed)
            module = caffe_compat.net.Net(definition, *state, feed.shapes, fill=stored is None)
        self._attach(Passes(module, feed))
        if stored:
            fit = self._copy(stored)
            module.fill(fit.unset)
            if digests and not fit.unset:
                source = ModelSource(files[0], files[1], definition.dialect, level, state[2], partial=True)
                self._shortcut = Shortcut(self._passes, source, digests, self.outputs)

    @classmethod
    def around(cls, passes: Passes) -> Net:
        """The face of a module that exists already."""
        net = cls.__new__(cls)
        net._attach(passes)
        return net

    def _attach(self, passes: Passes) -> None:
        self._module, self._passes = passes.module, passes
        self.blobs: OrderedDict[str, Blob] = OrderedDict(passes.blobs)
        self._layer_names = [node.name for node in passes.nodes]
        self._blob_names = list(self.blobs)
        weights = [passes.layer_weights[node.step.layer] if node.step else BlobVec() for node in passes.nodes]
        self.layers = [_layer_view(node, blobs) for node, blobs in zip(passes.nodes, weights, strict=True)]
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.params = OrderedDict(pair for pair in zip(self._layer_names, weights, strict=True) if pair[1])
        self.top_names = OrderedDict((node.name, node.tops) for node in passes.nodes)
        self.bottom_names = OrderedDict((node.name, node.bottoms) for node in passes.nodes)
        self.inputs = [top for node in passes.nodes if node.type == "Input" for top in node.tops]
        self.blob_loss_weights: OrderedDict[str, float] = OrderedDict()
        unread: set[str] = set()
        for node in passes.nodes:
            self.blob_loss_weights.update(zip(node.tops, node.loss_weights, strict=True))
            unread.difference_update(node.bottoms)
            unread.update(node.tops)
        self.outputs = sorted(unread)
        # Under these names scripts reach into BVLC's C++ class.
        self._blobs, self._blob_loss_weights = BlobVec(self.blobs.values()), list(self.blob_loss_weights.values())
        self._inputs, self._outputs = self._blob_ids(self.inputs), self._blob_ids(self.outputs)

    def _blob_ids(self, names: Iterable[str]) -> list[int]:
        return [self._blob_names.index(name) for name in names]

    def _top_ids(self, position: int) -> list[int]:
        return self._blob_ids(self._passes.nodes[position].tops)

    def _bottom_ids(self, position: int) -> list[int]:
        return self._blob_ids(self._passes.nodes[position].bottoms)

    @property
    def module(self) -> caffe_compat.net.Net:
        """The torch module that does the work. Every later pass runs it, and so follows whatever is done to it."""
        self._leave_shortcut()
        return self._module

    def reshape(self) -> None:
        """Give every blob the shape that follows from the inputs'. `forward` does so too."""
        with as_pycaffe():
            self._passes.reshape()

    def forward(
        self, blobs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **inputs: Any
    ) -> dict[str, Array]:
        """Run the layers from `start` to `end`. Gives the outputs, or the tops of `end`, and `blobs`."""
        first, last = self._position(start, 0), self._position(end, len(self.layers) - 1)
        for name, values in self._checked(inputs, self.inputs, "inputs"):
            self.blobs[name].data[...] = values
        self._forward(first, last)
        wanted = self.outputs if end is None else self.top_names[end]
        return {name: self.blobs[name].data for name in (*wanted, *(blobs or ()))}

    def backward(
        self, diffs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **outputs: Any
    ) -> dict[str, Array]:
        """Go from `start` back to `end`. Gives the gradients of the inputs, or of `end`'s bottoms, and `diffs`."""
        first, last = self._position(start, len(self.layers) - 1), self._position(end, 0)
        for name, values in self._checked(outputs, self.outputs, "outputs"):
            self.blobs[name].diff[...] = values
        self._backward(first, last)
        wanted = self.inputs if end is None else self.bottom_names[end]
        return {name: self.blobs[name].diff for name in (*wanted, *(diffs or ()))}

    def _forward(self, start: int, end: int) -> float:
        with as_pycaffe():
            if self._shortcut and (start, end) == (0, len(self.layers) - 1) and self._shortcut.forward():
                return 0.0
            self._settle()
            return self._passes.forward(start, end)

    def _settle(self) -> None:
        if self._shortcut:
            self._shortcut.catch_up()

    def _leave_shortcut(self) -> None:
        self._settle()
        self._shortcut = None

    def _backward(self, start: int, end: int) -> None:
        with as_pycaffe():
            self._passes.backward(start, end)

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: Any) -> dict[str, Array]:
        """`forward` on any number of samples, a batch at a time."""
        return _joined(
            [_copies(self.forward(blobs, **batch)) for batch in self._batches(inputs)], inputs, self._batch_size
        )

    def forward_backward_all(
        self, blobs: Sequence[str] | None = None, diffs: Sequence[str] | None = None, **given: Any
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """`forward` and `backward` on any number of samples: `given` has inputs, and the outputs' gradients."""
        sides = ({name: given[name] for name in names if name in given} for names in (self.inputs, self.outputs))
        values, gradients = [], []
        for inputs, outputs in zip_longest(*map(self._batches, sides), fillvalue=dict[str, Any]()):
            values.append(_copies(self.forward(blobs, **inputs)))
            gradients.append(_copies(self.backward(diffs, **outputs)))
        return _joined(values, given, self._batch_size), _joined(gradients, given, self._batch_size)

    def set_input_arrays(self, data: Array, labels: Array) -> None:
        """Give a MemoryData layer its samples."""
        self._passes.feed.set_arrays(data, labels)

    _set_input_arrays = set_input_arrays

    def clear_param_diffs(self) -> None:
        for blob in self._passes.weights:
            blob.gradients.write(torch.zeros(blob.shape))

    def copy_from(self, weights_file: PathLike) -> None:
        """As in Caffe, a wrong shape is an error, and layers that only one side has are skipped (with a warning)."""
        self._copy(read_weights(weights_file))

    load_hdf5 = copy_from

    def share_with(self, other: Net) -> None:
        """Use the very weights of `other`'s layers of the same names."""
        shared: dict[torch.Tensor, WeightBlob] = {}
        for name in self.params.keys() & other.params.keys():
            ours, theirs = self.params[name], other.params[name]
            if [blob.shape for blob in ours] != [blob.shape for blob in theirs]:
                raise CaffeCompatError(f"cannot share layer {name!r}: it has {ours} here and {theirs} there")
            for blob, their_blob in zip(ours, theirs, strict=True):
                assert isinstance(blob, WeightBlob) and isinstance(their_blob, WeightBlob)
                shared[blob.tensor] = their_blob
        for blob in self._passes.weights:
            if blob.tensor in shared:
                blob.share(shared[blob.tensor])

    def save(self, filename: PathLike) -> None:
        """Write a caffemodel that, like Caffe's, also holds each layer's settings, bottoms and tops."""
        with self._passes.syncing_weights():
            save_caffemodel(filename, self._module, self._passes.nodes)

    def save_hdf5(self, filename: PathLike) -> None:
        with self._passes.syncing_weights():
            write_hdf5(filename, weights_of(self._module))

    def _copy(self, stored: Weights) -> Fit:
        self._leave_shortcut()
        with self._passes.syncing_weights():
            fit = apply_weights(self._module, stored, partial=True)
        if fit.mismatched or (self.params and not fit.loaded):
            raise CaffeCompatError(f"{stored.origin} does not fit {self._module.definition.origin}: {fit}")
        if fit.problems:
            logger.warning("%s: %s", stored.origin, fit)
        return fit

    def _position(self, layer: str | None, default: int) -> int:
        if layer is not None and layer not in self.layer_dict:
            raise CaffeCompatError(
                f"{self._module.definition.origin}: no layer {layer!r}.{suggest(layer, self.layer_dict)}"
            )
        return default if layer is None else self._layer_names.index(layer)

    def _checked(self, given: Mapping[str, Any], names: list[str], what: str) -> list[tuple[str, Any]]:
        if given and given.keys() != set(names):
            raise CaffeCompatError(f"give all of the {what} or none: {listing(names)}, not {listing(given)}")
        for name, values in given.items():
            if np.shape(values)[:1] != self.blobs[name].shape[:1]:
                shapes = f"{np.shape(values)}, but the blob is {self.blobs[name].shape}"
                raise CaffeCompatError(f"{name!r} is given as {shapes}; reshape the blob, or use forward_all")
        return list(given.items())

    @property
    def _batch_size(self) -> int:
        return next(iter(self.blobs.values())).shape[0]

    def _batches(self, arrays: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The last batch is filled up with zeros."""
        size = self._batch_size
        for start in range(0, len(next(iter(arrays.values()), ())), size):
            parts = {name: np.asarray(array[start : start + size]) for name, array in arrays.items()}
            yield {name: np.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1)) for name, x in parts.items()}


def _layer_view(node: Node, blobs: BlobVec) -> LayerView | Layer:
    """A Python layer is the user's own object, whose methods scripts call."""
    host = node.step.layer.numpy_layer() if node.step else None
    return host.user if host else LayerView(node.type, blobs)


def _copies(results: Mapping[str, Array]) -> dict[str, Array]:
    return {name: array.copy() for name, array in results.items()}


def _joined(batches: list[dict[str, Array]], given: Mapping[str, Any], batch_size: int) -> dict[str, Array]:
    """One array a blob, without the padding. A blob that has no row for each sample, such as a loss, keeps all."""
    if not batches:
        raise CaffeCompatError("give at least one sample, by the name of its blob")
    count = len(next(iter(given.values())))
    joined = {name: np.concatenate([np.atleast_1d(batch[name]) for batch in batches]) for name in batches[0]}
    return {name: x[:count] if batches[0][name].shape[:1] == (batch_size,) else x for name, x in joined.items()}
