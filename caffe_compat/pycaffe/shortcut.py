"""Plain inference through the engine that `detect` uses, which is faster than going layer by layer."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from caffe_compat.backends.base import Engine
from caffe_compat.disk_cache import file_digest
from caffe_compat.errors import CaffeCompatError
from caffe_compat.inference.engine import open_engine
from caffe_compat.models import ModelSource
from caffe_compat.pycaffe import process
from caffe_compat.pycaffe.passes import Passes

logger = logging.getLogger(__name__)

# Converting a smaller network pays only in a script that runs it again and again.
LEAST_OPERATIONS, LEAST_PASSES = 200_000_000, 10


def file_digests(*paths: Path | None) -> list[str | None]:
    """None for what cannot be read a second time, such as a pipe."""
    return [file_digest(path) if path and path.is_file() else None for path in paths]


class Shortcut:
    """Serves while a script only fills the inputs and reads the outputs of a network that is as its files say.

    An inner blob is worked out when someone looks at it, and from then on the layers run one by one. The engine
    reads the files itself, so `digests` says what they held when the network was loaded.
    """

    def __init__(self, passes: Passes, source: ModelSource, digests: list[str | None], outputs: Sequence[str]) -> None:
        self.passes, self.source, module = passes, source, passes.module
        self.outputs = [name for name in outputs if name not in module.inputs]
        ends = [passes.blobs[name].values for name in (*module.inputs, *outputs)]
        self._inner = {name: blob for name, blob in passes.blobs.items() if blob.values not in ends}
        self._digests = digests
        self._engine: Engine | None = None
        self._inputs: dict[str, Tensor] | None = None
        self._passes_to_wait = LEAST_PASSES if sum(step.cost for step in module.steps) < LEAST_OPERATIONS else 0
        self._usable = (
            all(digests)
            and not passes.feed.streams
            and not any(node.has_backward or any(node.loss_weights) for node in passes.nodes)
            and not any(step.bottoms and module.inputs.keys() & step.tops for step in module.steps)
            and all(step.layer.is_repeatable() for step in module.steps)
        )

    def forward(self) -> bool:
        """Whether it could do the pass."""
        passes = self.passes
        watched = any(blob.values.is_watched for blob in self._inner.values())
        self._usable &= not watched and not any(blob.is_exposed for blob in passes.weights)
        if not self._usable or process.current_device().type != "cpu":
            return False
        if self._passes_to_wait:
            self._passes_to_wait -= 1
            return False
        inputs = passes.given_inputs()
        try:
            self._engine = self._engine or self._open_engine()
            results = self._engine({name: inputs[name].numpy() for name in self._engine.signature.inputs})
        except CaffeCompatError as error:  # the layers may still manage, or else they say what is wrong
            logger.debug("Running layer by layer: %s", error)
            self._usable = False
            return False
        if passes.reshaped_for != [tensor.shape for tensor in inputs.values()]:
            passes.reshape()
        for name in self.outputs:
            passes.blobs[name].shape = results[name].shape
            passes.blobs[name].data = results[name]
        self._inputs = inputs
        for blob in (*self._inner.values(), *passes.weights):
            blob.values.catch_up = self.catch_up
        return True

    def catch_up(self) -> None:
        """Give the inner blobs the values of the last pass."""
        inputs, self._inputs = self._inputs, None
        if inputs is not None:
            for blob in (*self._inner.values(), *self.passes.weights):
                blob.values.catch_up = None
            for name, tensor in self.passes.recompute(inputs).items():
                if name in self._inner:
                    self._inner[name].values.write(tensor.float())

    def _open_engine(self) -> Engine:
        self._require_same_files()
        engine = open_engine(self.source, self.outputs, "cpu")
        self._require_same_files()
        return engine

    def _require_same_files(self) -> None:
        if file_digests(self.source.path, self.source.weights) != self._digests:
            raise CaffeCompatError("the files have changed since the network was loaded")
