"""From a model's files to an engine. With a warm cache that takes neither torch nor onnx."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from caffe_compat.converters.calibration import Calibration
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.inference.engine import cache
from caffe_compat.inference.engine.base import Engine, Precision
from caffe_compat.inference.engine.devices import parse_device, processor_features, torch_device
from caffe_compat.inference.engine.entries import Request, engine_from
from caffe_compat.inference.engine.native.suitability import machine_obstacle
from caffe_compat.models import ModelSource

logger = logging.getLogger(__name__)

BACKENDS = ("native", "onnxruntime", "torch")


def open_engine(
    source: ModelSource,
    outputs: Sequence[str] | None = None,
    device: str | None = None,
    precision: Precision = "exact",
    calibration: Calibration | None = None,
    backend: str | None = None,
) -> Engine:
    """`outputs` are blob names; by default the one that `detect` shows. The precision "fast" needs a `calibration`.

    `backend`, or else $CAFFE_COMPAT_BACKEND, insists on one of BACKENDS. By default the fastest that can run the
    network is taken.
    """
    backend = backend or os.environ.get("CAFFE_COMPAT_BACKEND") or None
    if backend not in (None, *BACKENDS):
        raise CaffeCompatError(f"the back end is one of {listing(BACKENDS)}, not {backend!r}")
    if precision not in ("exact", "fast"):
        raise CaffeCompatError(f"the precision is exact or fast, not {precision!r}")
    if source.is_onnx:
        return _open_onnx(source, outputs, device, precision, backend)
    if precision == "fast" and calibration is None:
        raise CaffeCompatError("fast precision checks itself on sample inputs, so it needs a calibration")
    on_cpu_only = backend in ("native", "onnxruntime")
    if on_cpu_only and parse_device(device)[0] == "cuda":
        raise CaffeCompatError(f"the {backend} back end runs a prototxt on the CPU only; use torch, or an ONNX file")
    request = Request(
        source,
        tuple(outputs or ()),
        "cpu" if on_cpu_only else torch_device(device),
        device is not None,
        calibration if precision == "fast" else None,
        backend,
    )
    key = _key(request)
    known = cache.read(key) if key else None
    if known and (engine := engine_from(known, str(source.path))):
        return engine

    from caffe_compat.inference.engine.converting import convert

    engine, entry = convert(request, exportable=known is None)
    # A key that has changed means that a file did, while it was being read. None meant a download still to come.
    if entry and not known and (after := _key(request)) and key in (None, after):
        cache.write(after, entry)
    return engine


def _open_onnx(
    source: ModelSource, outputs: Sequence[str] | None, device: str | None, precision: Precision, backend: str | None
) -> Engine:
    from caffe_compat.inference.engine.onnx_engine import open_file

    if source != ModelSource(source.path):
        raise CaffeCompatError(f"{source.path}: an ONNX file is complete, so it takes no weights, dialect or stages")
    if backend not in (None, "onnxruntime"):
        raise CaffeCompatError(f"{source.path}: only onnxruntime runs ONNX files, not {backend}")
    engine = open_file(source.path, outputs, device)
    if precision == "fast" and engine.numbers not in ("fp16", "int8"):
        logger.info("%s runs as it was written; `export --precision fast` makes a faster one", source.path)
    return engine


def _key(request: Request) -> str | None:
    """None where nothing is cached: torch has nothing to convert, and we cannot know what a plugin depends on."""
    source = request.source
    if request.device != "cpu" or request.backend == "torch" or source.plugins:
        return None
    weights = source.weights_file(download=False)
    if not all(path is None or path.is_file() for path in (source.path, weights)):
        return None  # loading says what is wrong, and a pipe can be read only once
    return cache.make_key(
        [path and cache.file_digest(path) for path in (source.path, weights)],
        replace(source, path=Path(), weights=None),
        request.outputs,
        request.calibration and request.calibration.key,
        request.backend,
        sorted(processor_features()),
        machine_obstacle(),
        _replaced_layer_types(),
        _installed("onnxruntime"),
    )


def _installed(package: str) -> object:
    """Something that changes with the package's version, found without importing it."""
    spec = find_spec(package)
    return spec and spec.origin and cache.file_digest(Path(spec.origin))


def _replaced_layer_types() -> list[str]:
    """A program may have put a layer of its own in place of ours, but only if it has imported the layers."""
    registry = sys.modules.get("caffe_compat.layers.registry")
    kinds = registry.LAYER_TYPES if registry else {}
    return sorted(name for name, kind in kinds.items() if not kind.__module__.startswith("caffe_compat."))
