"""The cold start: build the network, choose its back end, and convert it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np

from caffe_compat.backends.base import Engine
from caffe_compat.backends.cache import Request
from caffe_compat.backends.native.suitability import machine_obstacle
from caffe_compat.backends.torch_engine import TorchEngine, fast_numbers
from caffe_compat.calibration import Deviation, Samples
from caffe_compat.converters.onnx.checking import require_equal, trial
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.converters.onnx.session import NotExportable
from caffe_compat.disk_cache import Entry
from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.graph import Graph
from caffe_compat.graph.ops.convolution import Linear
from caffe_compat.graph.passes import optimised
from caffe_compat.graph.passes.margins import narrow_margins
from caffe_compat.graph.storing import pack_graph
from caffe_compat.loading import build_net
from caffe_compat.lowering import analyse
from caffe_compat.schema.usage import default_output

logger = logging.getLogger(__name__)


def choose_backend(graph: Graph, device: str) -> str:
    if device != "cpu":
        return "torch"
    if machine_obstacle() is None:
        return "native"
    return "onnxruntime" if find_spec("onnxruntime") and not graph.opaque else "torch"


def convert(request: Request) -> tuple[Engine, Entry | None]:
    """The engine, and what the cache should keep, if anything."""
    job = _Conversion(request)
    backend = request.backend or choose_backend(job.graph, request.device)
    if backend == "torch":
        return job.on_torch(), None
    try:
        engine, entry = job.on_native() if backend == "native" else job.on_onnxruntime()
    except NotExportable as reason:
        if request.backend:
            raise CaffeCompatError(f"the {backend} back end cannot run this network: {reason}") from reason
        logger.info("Running on torch, as %s cannot run this network: %s", backend, reason)
        return job.on_torch(), None
    metadata = replace(job.metadata, numbers=engine.numbers).entries()
    entry.facts |= {"backend": backend, "metadata": metadata, "notes": job.notes}
    # Users' code may change unseen by the cache.
    return engine, entry if not job.graph.opaque and all(step.layer.built_in for step in job.net.steps) else None


def _before_selection(graph: Graph) -> Graph | None:
    """A detector up to its scores and boxes. The rows that it selects cannot be compared, as near ties swap them."""
    first = next((index for index, node in enumerate(graph.nodes) if node.op.sizes_vary), None)
    if first is None or any(isinstance(node.op, Linear) for node in graph.nodes[first:]):
        return None
    return replace(graph, outputs={name: name for name in graph.nodes[first].inputs}).pruned()


class _Conversion:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.net, fit = (request.builder.build(), None) if request.builder else build_net(request.source)
        specs = [step.layer.spec for step in self.net.steps]
        self.lowered = analyse(self.net, request.outputs or [default_output(self.net.definition, specs)])
        self.portable = optimised(self.lowered.graph, portable=True)
        self.graph = narrow_margins(self.portable)
        self.metadata = Metadata(self.lowered.signature, self.lowered.locality)
        # What the user has been told, for a warm start to tell again.
        self.notes = [(logging.WARNING, f"{request.source.weights}: {fit}")] if fit and fit.problems else []

    def on_torch(self) -> Engine:
        on_host = self.request.backend is None and not all(layer.traceable for _, layer in self.graph.opaque)
        device = "cpu" if on_host and not self.request.device_was_named else self.request.device
        # On a GPU, putting a margin back costs more than computing it.
        graph = self.graph if device == "cpu" else self.portable

        def build(numbers: str) -> Engine:
            return TorchEngine(graph, replace(self.metadata, numbers=numbers), device)

        return self._fastest(build("fp32"), build, "fp32" if on_host else fast_numbers(device))

    def on_native(self) -> tuple[Engine, Entry]:
        if obstacle := machine_obstacle():
            raise NotExportable(obstacle)
        from caffe_compat.backends.native.engine import NativeEngine

        def build(numbers: str, graph: Graph = self.graph) -> Engine:
            return NativeEngine(graph, replace(self.metadata, numbers=numbers))

        if self.graph.opaque:  # such a layer may have state, or be random
            return self._fastest(build("fp32"), build, "int16"), Entry({})
        graph, arrays = pack_graph(self.graph)
        exact, probe = self._checked(build("fp32")), _before_selection(self.graph)
        if probe is None or self.request.calibration is None:
            return self._fastest(exact, build, "int16"), Entry({"graph": graph}, arrays)
        numbers = self._fastest(build("fp32", probe), partial(build, graph=probe), "int16").numbers
        return exact if numbers == "fp32" else build(numbers), Entry({"graph": graph}, arrays)

    def on_onnxruntime(self) -> tuple[Engine, Entry]:
        from caffe_compat.backends.onnx_engine import specialise
        from caffe_compat.converters.onnx.int8 import quantised
        from caffe_compat.converters.onnx.model import build_model

        model, contents = build_model(self.portable, self.lowered.free_axes), {}

        def build(numbers: str) -> Engine:
            written = quantised(model, self._samples())[0] if numbers == "int8" else model
            metadata = replace(self.metadata, numbers=numbers)
            engine, contents[numbers] = specialise(written, str(self.request.source.path), self.portable, metadata)
            return engine

        engine = self._fastest(self._checked(build("fp32")), build, "int8")
        shapes_only = None if self.graph.opaque else pack_graph(self.portable, weights=False)[0]
        return engine, Entry({"graph": shapes_only}, {"model": np.frombuffer(contents[engine.numbers], np.uint8)})

    def _checked(self, engine: Engine) -> Engine:
        """The engine, once it has given the network's own results."""
        shapes, names = self.lowered.free_axes.check_shapes(1)[0], list(self.graph.outputs)
        inputs, results = trial(self.net, shapes, names, self.lowered.signature.model_info)
        for (name, found), result in zip(engine(inputs).items(), results, strict=True):
            require_equal(name, found, result, "fp32", self.graph.is_discontinuous)
        return engine

    def _samples(self) -> Samples:
        assert self.request.calibration
        return self.request.calibration.samples(self.lowered.signature, self.lowered.free_axes)

    def _fastest(self, exact: Engine, build: Callable[[str], Engine], numbers: str) -> Engine:
        """For fast precision the engine in `numbers`, if it stays near the exact one on the samples."""
        if self.request.calibration is None:
            return exact
        if numbers == "fp32":
            self._tell(logging.INFO, "fast: nothing is quicker than fp32 for this network on this machine")
            return exact
        fast, samples = build(numbers), self._samples().held_out
        deviation = Deviation.between(
            *([each for blobs in samples for each in run(blobs).values()] for run in (fast, exact))
        )
        finding = f"fast: on sample pictures {numbers} differs from exact by {deviation}"
        if deviation.tolerable:
            self._tell(logging.INFO, finding)
            return fast
        self._tell(logging.WARNING, f"{finding}, which is too much; running in exact precision")
        return exact

    def _tell(self, level: int, note: str) -> None:
        logger.log(level, "%s", note)
        self.notes.append((level, note))
