"""A network whose weights a program may rewrite, run for any of its blobs at any input size."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from caffe_compat.backends.cache import NetBuilder
from caffe_compat.backends.tiling import Results
from caffe_compat.converters.weights.stored import Blob, Weights
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.inference.engine import Engine, open_engine
from caffe_compat.models import ModelSource
from caffe_compat.schema.definition import Definition
from caffe_compat.schema.shapes import Shape
from caffe_compat.schema.signature import Blobs

if TYPE_CHECKING:
    from caffe_compat.net import Net

_MOST_ENGINES = 8

# Input shapes by name. Empty for those that the prototxt declares.
_Shapes = tuple[tuple[str, Shape], ...]


@dataclass(frozen=True)
class EditableNet:
    """To edit it, make a copy with `dataclasses.replace`. Engines are made on demand, and kept in the cache on disk."""

    definition: Definition
    weights: Weights
    # Identifies `weights`.
    digest: str
    device: str | None = None
    # Blobs in place of the stored ones, by layer. Their shapes are free, and a bias may be left out.
    written: Mapping[str, Sequence[Blob]] = field(default_factory=dict)
    # None where the declared shapes do not work.
    _engines: dict[tuple[tuple[str, ...], _Shapes], Engine | None] = field(default_factory=dict, init=False)

    def run(self, inputs: Blobs, outputs: Sequence[str]) -> Results:
        names = tuple(dict.fromkeys(outputs))
        # The engine for the declared shapes comes first, as one cache entry then serves pictures of every size.
        engine = self._engine(names, ()) if self._declares_shapes else None
        if engine is None or not _takes(engine, inputs):
            engine = self._engine(names, tuple((name, blob.shape) for name, blob in inputs.items()))
        needed = engine.signature.inputs if engine else {}
        if engine is None or needed.keys() - inputs.keys():
            missing = listing(repr(name) for name in needed if name not in inputs)
            raise CaffeCompatError(f"{self.definition.origin}: the input {missing} has not been set")
        return engine({name: inputs[name] for name in needed})

    @property
    def _declares_shapes(self) -> bool:
        return all(layer.input_param.shape for layer in self.definition.proto.layer if layer.type == "Input")

    def _engine(self, outputs: tuple[str, ...], shapes: _Shapes) -> Engine | None:
        if (outputs, shapes) not in self._engines:
            source = ModelSource(Path(self.definition.origin))
            builder = NetBuilder(partial(self._build, outputs, dict(shapes)), self._key(shapes))
            try:
                engine = open_engine(source, outputs, self.device, builder=builder)
            except CaffeCompatError:
                if shapes:
                    raise
                engine = None
            if len(self._engines) >= _MOST_ENGINES:
                del self._engines[next(reversed(self._engines))]
            self._engines[outputs, shapes] = engine
        return self._engines[outputs, shapes]

    def _key(self, shapes: _Shapes) -> str:
        digest = hashlib.sha256(self.definition.proto.SerializeToString(deterministic=True))
        sizes = {key: [blob.shape for blob in blobs] for key, blobs in self.written.items()}
        digest.update(repr((self.digest, self.definition.dialect, shapes, sizes)).encode())
        for blobs in self.written.values():
            for blob in blobs:
                digest.update(blob.tobytes())
        return digest.hexdigest()

    def _build(self, outputs: Sequence[str], shapes: Mapping[str, Shape]) -> Net:
        """Only the layers that `outputs` depend on need weights."""
        from caffe_compat.converters.weights.adapting import weighted_steps
        from caffe_compat.converters.weights.fitting import Fit, apply_weights
        from caffe_compat.net import Net

        net = Net(self.definition, input_shapes=shapes, fill=False, deploy=True, lenient=True)
        steps, used = weighted_steps(net), {id(step) for step, _ in net.plan(outputs)}
        blobs = dict(self.weights.blobs)
        for key, given in self.written.items():
            blobs[key] = _shaped(given, [tuple(blob.shape) for blob in steps[key].layer.blobs] if key in steps else [])
        fit = apply_weights(net, replace(self.weights, blobs=blobs), partial=True)
        faults = Fit(
            missing=[key for key in fit.missing if id(steps[key]) in used],
            mismatched={key: how for key, how in fit.mismatched.items() if id(steps[key]) in used},
            left_over=[key for key in fit.left_over if self.written.get(key)],
        )
        if faults.problems:
            sizes = listing("x".join(map(str, shape)) for shape in net.inputs.values())
            raise CaffeCompatError(
                f"{self.weights.origin} does not fit {self.definition.origin} with an input of {sizes}: "
                + "; ".join(faults.problems)
            )
        net.fill(fit.unset, seed=0)
        return net


def _takes(engine: Engine, inputs: Blobs) -> bool:
    """Whether the inputs differ from the engine's own shapes only along free axes."""
    for name, declared in engine.signature.inputs.items():
        shape = inputs[name].shape if name in inputs else declared
        fixed = set(range(len(declared))) - set(engine.signature.free_axes[name])
        if len(shape) != len(declared) or any(shape[axis] != declared[axis] for axis in fixed):
            return False
    return True


def _shaped(blobs: Sequence[Blob], shapes: Sequence[Shape]) -> list[Blob]:
    """Written blobs in a layer's shapes where the counts agree, with zeros for a bias that was left out."""
    shaped = [
        blob.reshape(shapes[index]) if index < len(shapes) and blob.size == np.prod(shapes[index]) else blob
        for index, blob in enumerate(blobs)
    ]
    return [*shaped, np.zeros(shapes[1], np.float32)] if (len(blobs), len(shapes)) == (1, 2) else shaped
