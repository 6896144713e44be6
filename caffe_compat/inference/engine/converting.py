"""The cold start: build the network, choose its back end, and convert it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from caffe_compat.converters.calibration import Deviation
from caffe_compat.converters.loading import build_net
from caffe_compat.converters.onnx_checking import require_equal, trial
from caffe_compat.converters.onnx_metadata import Metadata
from caffe_compat.converters.onnx_session import NotExportable
from caffe_compat.errors import CaffeCompatError
from caffe_compat.inference.engine.base import Engine
from caffe_compat.inference.engine.cache import Entry
from caffe_compat.inference.engine.entries import Request, engine_from
from caffe_compat.inference.engine.native import suitability
from caffe_compat.inference.engine.torch_engine import TorchEngine, fast_numbers
from caffe_compat.rewrites.analysis import analyse
from caffe_compat.rewrites.lifting import is_built_in, is_traceable
from caffe_compat.rewrites.pipeline import optimised
from caffe_compat.rewrites.storing import pack_graph
from caffe_compat.schema.usage import default_output

logger = logging.getLogger(__name__)

# With this share of its arithmetic in Winograd's form, a network is faster on our kernels than on ONNX Runtime.
# Fast precision takes them at any share, because their int16 keeps far closer to exact than int8 does.
_WINOGRAD_SHARE = 0.4


def convert(request: Request, exportable: bool = True) -> tuple[Engine, Entry | None]:
    """The engine, and what the cache should keep, if anything. `exportable` is False if that is known to fail."""
    job = _Conversion(request)
    layers = [layer for _, layer in job.graph.opaque]
    # Users' code may change unseen by the cache, and exporting it on every start would cost more than it gains.
    ours = all(is_built_in(step.layer) for step in job.net.steps)
    if request.backend is None and not all(map(is_traceable, layers)):
        return job.on_torch(request.device if request.device_was_named else "cpu", may_round=False), None
    if request.device != "cpu" or request.backend == "torch" or not exportable or not (ours or request.backend):
        return job.on_torch(request.device), None

    has_runtime = find_spec("onnxruntime") is not None
    attempts = {"native": job.for_native, "onnxruntime": job.for_onnxruntime}
    if request.backend:
        attempts = {request.backend: attempts[request.backend]}
    elif not has_runtime:
        del attempts["onnxruntime"]
    elif request.calibration is None and suitability.winograd_share(job.graph) < _WINOGRAD_SHARE:
        del attempts["native"]
    for backend, attempt in attempts.items():
        try:
            engine, entry = attempt()
        except NotExportable as reason:
            if request.backend:
                raise CaffeCompatError(f"the {backend} back end cannot run this network: {reason}") from reason
            logger.debug("Not on %s: %s", backend, reason)
        else:
            entry.facts |= {"backend": backend, "notes": job.notes}
            return engine, entry if ours else None
    return job.on_torch("cpu"), Entry({"backend": "torch"})


class _Conversion:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.net, fit = build_net(request.source)
        specs = [step.layer.spec for step in self.net.steps]
        self.analysis = analyse(self.net, request.outputs or [default_output(self.net.definition, specs)])
        self.graph = optimised(self.analysis.graph)
        self.metadata = Metadata(self.analysis.signature, self.analysis.locality)
        self.info = self.analysis.signature.model_info
        # What the user has been told, for a warm start to tell again.
        self.notes = [(logging.WARNING, f"{request.source.weights}: {fit}")] if fit and fit.problems else []

    def on_torch(self, device: str, may_round: bool = True) -> Engine:
        # On a GPU, putting a margin back costs more than computing it.
        graph = self.graph if device == "cpu" else optimised(self.analysis.graph, portable=True)

        def build(numbers: str) -> Engine:
            return TorchEngine(graph, replace(self.metadata, numbers=numbers), device)

        return self._fastest(build("fp32"), build, fast_numbers(device) if may_round else "fp32")

    def for_native(self) -> tuple[Engine, Entry]:
        if obstacle := suitability.obstacle(self.graph):
            raise NotExportable(obstacle)
        from caffe_compat.inference.engine.native.engine import NativeEngine

        def build(numbers: str) -> Engine:
            return NativeEngine(self.graph, replace(self.metadata, numbers=numbers))

        exact, names = build("fp32"), list(self.graph.outputs)
        inputs, results = trial(self.net, self.analysis.freedom.check_shapes()[0], names, self.info)
        for (name, found), result in zip(exact(inputs).items(), results, strict=True):
            require_equal(name, found, result, "fp32", may_jump=False)
        engine = self._fastest(exact, build, "int16")
        graph, arrays = pack_graph(self.graph)
        metadata = replace(self.metadata, numbers=engine.numbers).entries()
        return engine, Entry({"graph": graph, "metadata": metadata}, arrays)

    def for_onnxruntime(self) -> tuple[Engine, Entry]:
        from caffe_compat.converters import onnx_export
        from caffe_compat.inference.engine.onnx_engine import specialised

        if self.graph.opaque:
            logger.info("Converting the network; this is done once")
        origin, export = str(self.request.source.path), None
        if calibration := self.request.calibration:
            try:
                export = onnx_export.convert(self.net, self.analysis, None, numbers="int8", calibration=calibration)
                self._report("int8", export.deviation)
            except onnx_export.Imprecise as refusal:
                self._report("int8", refusal.deviation)
        export = export or onnx_export.convert(self.net, self.analysis, None)
        model = np.frombuffer(specialised(export.content, origin), np.uint8)
        entry = Entry({"backend": "onnxruntime", "outputs": list(self.graph.outputs)}, {"model": model})
        engine = engine_from(entry, origin)
        assert engine is not None
        return engine, entry

    def _fastest(self, exact: Engine, build: Callable[[str], Engine], numbers: str) -> Engine:
        """For fast precision the engine in `numbers`, if it stays near the exact one on the samples."""
        if self.request.calibration is None:
            return exact
        if numbers == "fp32":
            self._tell(logging.INFO, "fast: nothing is quicker than fp32 for this network on this machine")
            return exact
        fast, samples = build(numbers), self.request.calibration.samples(self.analysis.signature, self.analysis.freedom)
        found, expected = ([result for each in samples for result in run(each).values()] for run in (fast, exact))
        deviation = Deviation.between(found, expected)
        self._report(numbers, deviation)
        return fast if deviation.tolerable else exact

    def _report(self, numbers: str, deviation: Deviation | None) -> None:
        finding = f"fast: on sample pictures {numbers} differs from exact by {deviation}"
        if deviation and deviation.tolerable:
            self._tell(logging.INFO, finding)
        else:
            self._tell(logging.WARNING, f"{finding}, which is too much; running in exact precision")

    def _tell(self, level: int, note: str) -> None:
        logger.log(level, "%s", note)
        self.notes.append((level, note))
