"""The ONNX Runtime back end, for networks that we have converted and for users' ONNX files."""

import logging
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from caffe_compat.backends.base import Engine
from caffe_compat.backends.devices import has_gpu_driver, local_rank, parse_device, thread_count
from caffe_compat.backends.empty_blobs import EmptyBlobGuard
from caffe_compat.backends.tiling import Results
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.converters.onnx.session import runtime, runtime_errors, session_options
from caffe_compat.errors import CaffeCompatError, listing, located, suggest
from caffe_compat.files import explained
from caffe_compat.graph.graph import Graph
from caffe_compat.schema.messages import pb
from caffe_compat.schema.signature import Blobs, Signature
from caffe_compat.threads import keep_after_fork

logger = logging.getLogger(__name__)

_PURPOSE = "Running an ONNX file"
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FOREIGN = "as written"
_TYPES = {"float": "float32", "double": "float64"}


class OnnxEngine(Engine):
    def __init__(
        self, session: Any, origin: str, metadata: Metadata, device: str = "cpu", graph: Graph | None = None
    ) -> None:
        super().__init__(metadata, "onnxruntime", device, graph)
        self._session, self._origin = session, origin
        # ONNX cannot give an output the name of an input.
        self._outputs = {
            name: f"{name}_out" if name in self.signature.inputs else name for name in self.signature.outputs
        }
        self._types = {each.name: _element_type(each, origin) for each in session.get_inputs()}
        ours = metadata.numbers != _FOREIGN
        self._pictures = {name for name, dtype in self._types.items() if ours and dtype == np.uint8}

    def run_whole(self, blobs: Blobs) -> Results:
        feeds = self._feeds(blobs)
        shapes = listing("x".join(map(str, blob.shape)) for blob in blobs.values())
        with runtime_errors(f"{self._origin}: cannot run at {shapes}"):
            if self.device == "cpu":
                found = self._session.run(list(self._outputs.values()), feeds)
            else:
                binding = self._session.io_binding()
                for name, feed in feeds.items():
                    binding.bind_cpu_input(name, feed)
                for name in self._outputs.values():
                    binding.bind_output(name, "cuda", int(self.device.removeprefix("cuda:")))
                self._session.run_with_iobinding(binding)
                found = binding.copy_outputs_to_cpu()
        # Copies, because a result that was kept would hold on to a part of the runtime's arena.
        return {name: np.array(result, np.float32) for name, result in zip(self._outputs, found, strict=True)}

    def _feeds(self, blobs: Blobs) -> Blobs:
        return {name: self._feed(name, blob) for name, blob in blobs.items()}

    def _feed(self, name: str, blob: Any) -> Any:
        dtype = self._types[name]
        if dtype.kind in "iu" and blob.dtype != dtype:
            whole, limits = np.rint(blob), np.iinfo(dtype)
            if whole.min() < limits.min or whole.max() > limits.max:
                raise CaffeCompatError(f"{self._origin}: input {name!r} is {dtype}, so it can take no mean or scale")
            blob = whole
        return np.asarray(np.moveaxis(blob, 1, -1) if name in self._pictures else blob, dtype, order="C")


class FileEngine(OnnxEngine):
    """`outputs` picks from the file's; by default the one that its `model_info` names, or else its last."""

    def __init__(self, session: Any, path: Path, outputs: Sequence[str] | None, device: str = "cpu") -> None:
        with located(path):
            ours = Metadata.read(session.get_modelmeta().custom_metadata_map)
            ours = ours if ours and _still_describes(ours.signature, session) else None
            metadata = ours or Metadata(_foreign_signature(session), numbers=_FOREIGN)
            known, shown = metadata.signature.outputs, metadata.signature.model_info.output
            for name in outputs or ():
                if name not in known:
                    hint = suggest(name, known) or f" It has {listing(known)}; export again with --blob {name}"
                    raise CaffeCompatError(f"no output {name!r}.{hint}")
        chosen = {name: known[name] for name in outputs or [shown if shown in known else list(known)[-1]]}
        signature = replace(metadata.signature, outputs=chosen)
        super().__init__(session, str(path), replace(metadata, signature=signature), device)
        self._guard = EmptyBlobGuard(path)

    def _feeds(self, blobs: Blobs) -> Blobs:
        feeds = super()._feeds(blobs)
        self._guard.check({name: feed.shape for name, feed in feeds.items()})
        return feeds


def open_file(path: Path, outputs: Sequence[str] | None, device: str | None) -> OnnxEngine:
    kind, index = parse_device(device)
    with explained("read", path):
        path.open("rb").close()
    if kind != "cpu":
        index = local_rank() if index is None else index
        try:
            return FileEngine(_cuda_session(path, index), path, outputs, f"cuda:{index}")
        except _NoCuda as reason:
            if kind == "cuda":
                raise CaffeCompatError(f"{path}: cannot run on {device}: {reason}") from None
    return FileEngine(_session(str(path), path, _options()), path, outputs)


def specialise(model: Any, origin: str, graph: Graph, metadata: Metadata) -> tuple[OnnxEngine, bytes]:
    """The engine for a ModelProto, and the model as optimised for this processor, which loads with no further work."""
    with tempfile.TemporaryDirectory() as folder:
        options = _options()
        options.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
        engine = OnnxEngine(_session(model.SerializeToString(), origin, options), origin, metadata, graph=graph)
        return engine, Path(options.optimized_model_filepath).read_bytes()


def open_specialised(model: bytes, origin: str, graph: Graph, metadata: Metadata) -> OnnxEngine:
    options = _options()
    options.graph_optimization_level = runtime(_PURPOSE).GraphOptimizationLevel.ORT_DISABLE_ALL
    return OnnxEngine(_session(model, origin, options), origin, metadata, graph=graph)


class _NoCuda(Exception):
    pass


def _options() -> Any:
    options = session_options(_PURPOSE)
    options.intra_op_num_threads = thread_count()
    # A pattern takes a second block of memory for every new size of picture.
    options.enable_mem_pattern = False
    # Between runs the cores are wanted for decoding, flow and writing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _session(model: str | bytes, origin: object, options: Any, providers: Sequence[object] = (_CPU,)) -> Any:
    with runtime_errors(f"{origin}: not an ONNX file that ONNX Runtime can load"):
        # With fallback on, it would answer a GPU's failure by moving to the CPU.
        session = runtime(_PURPOSE).InferenceSession(model, options, providers=list(providers), enable_fallback=False)
    return keep_after_fork(session)


def _cuda_session(path: Path, index: int) -> Any:
    library = runtime(_PURPOSE)
    if _CUDA not in library.get_available_providers():
        raise _NoCuda("this ONNX Runtime has no CUDA provider; replace onnxruntime with onnxruntime-gpu")
    if not has_gpu_driver():  # the provider would print its complaints
        raise _NoCuda("there is no NVIDIA driver")
    library.preload_dlls()  # CUDA and cuDNN, from the packages that torch brings
    # The default search tries every algorithm anew for every size of picture.
    provider = (_CUDA, {"device_id": index, "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0})
    strict = _options()
    strict.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        session, all_on_gpu = _session(str(path), path, strict, [provider]), True
    except CaffeCompatError:
        try:
            session, all_on_gpu = _session(str(path), path, _options(), [provider, _CPU]), False
        except CaffeCompatError as error:
            raise _NoCuda(str(error).partition("can load: ")[2]) from error
    if session.get_providers()[0] != _CUDA:
        raise _NoCuda("ONNX Runtime could not start its CUDA provider; check the driver, CUDA and cuDNN")
    session.disable_fallback()  # older versions know no such argument, and would move to the CPU in a run
    if not all_on_gpu:
        logger.info("%s: ONNX Runtime keeps some of its nodes on the CPU", path)
    return session


def _still_describes(signature: Signature, session: Any) -> bool:
    """Another tool may have edited the graph and kept the metadata."""
    names = [each.name for each in session.get_outputs()]
    same_outputs = names == [f"{name}_out" if name in signature.inputs else name for name in signature.outputs]
    return same_outputs and signature.inputs.keys() == {each.name for each in session.get_inputs()}


def _foreign_signature(session: Any) -> Signature:
    """A free axis is declared as 1, or as 3 for the channels of a picture."""

    def declared(shape: Sequence[object]) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else 3 if axis == 1 else 1 for axis, size in enumerate(shape))

    inputs, outputs = (
        {each.name: each.shape for each in ends} for ends in (session.get_inputs(), session.get_outputs())
    )
    if not outputs:
        raise CaffeCompatError("it has no outputs")
    return Signature(
        {name: declared(shape) for name, shape in inputs.items()},
        {name: declared(shape) for name, shape in outputs.items()},
        {
            name: tuple(axis for axis, size in enumerate(shape) if not isinstance(size, int))
            for name, shape in inputs.items()
        },
        "bvlc",
        pb.NetParameter(),
    )


def _element_type(argument: Any, origin: str) -> np.dtype[Any]:
    name = argument.type.removeprefix("tensor(").removesuffix(")")
    if not re.fullmatch(r"float(16)?|double|u?int(8|16|32|64)", name):
        raise CaffeCompatError(f"{origin}: input {argument.name!r} is a {argument.type}, which we cannot feed")
    return np.dtype(_TYPES.get(name, name))
