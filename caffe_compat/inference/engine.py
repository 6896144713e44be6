"""A model as a function from arrays to arrays, on the fastest back end that the machine has.

With a warm cache that takes neither torch nor onnx.
"""

import logging
import os
from collections.abc import Sequence

from caffe_compat import disk_cache
from caffe_compat.backends import cache
from caffe_compat.backends.base import Engine, Precision
from caffe_compat.backends.devices import parse_device, torch_device
from caffe_compat.calibration import Calibration
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.models import ModelSource
from caffe_compat.schema.signature import Signature

__all__ = ["Calibration", "Engine", "Precision", "Signature", "open_engine"]

logger = logging.getLogger(__name__)

BACKENDS = ("native", "onnxruntime", "torch")


def open_engine(
    source: ModelSource,
    outputs: Sequence[str] | None = None,
    device: str | None = None,
    precision: Precision = "exact",
    calibration: Calibration | None = None,
    backend: str | None = None,
    builder: cache.NetBuilder | None = None,
) -> Engine:
    """A network as a function from float32 arrays to arrays, both by blob name, with no preprocessing.

    Args:
        source: The network, from `ModelSource.find`.
        outputs: Blob names. Default: the one that `detect` shows.
        device, precision: As for `Detector`.
        calibration: The samples that the precision "fast" needs.
        backend: "native", "onnxruntime" or "torch". Default: $CAFFE_COMPAT_BACKEND, or else the fastest that can run
            it.
        builder: A function that builds the network, which `source` then only names in messages.

    Raises:
        CaffeCompatError: The network cannot be built, or the back end or device cannot run it.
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
    request = cache.Request(
        source,
        tuple(outputs or ()),
        "cpu" if on_cpu_only else torch_device(device),
        device is not None,
        calibration if precision == "fast" else None,
        backend,
        builder,
    )
    key = request.key()
    if key and (known := disk_cache.read(cache.KIND, key)):
        return cache.engine_from(known, str(source.path))

    from caffe_compat.backends.choice import convert

    engine, entry = convert(request)
    # A key that has changed means that a file did, while it was being read. None meant a download still to come.
    if entry and (after := request.key()) and key in (None, after):
        disk_cache.write(cache.KIND, after, entry)
    return engine


def _open_onnx(
    source: ModelSource, outputs: Sequence[str] | None, device: str | None, precision: Precision, backend: str | None
) -> Engine:
    from caffe_compat.backends.onnx_engine import open_file

    if source != ModelSource(source.path):
        raise CaffeCompatError(f"{source.path}: an ONNX file is complete, so it takes no weights, dialect or stages")
    if backend not in (None, "onnxruntime"):
        raise CaffeCompatError(f"{source.path}: only onnxruntime runs ONNX files, not {backend}")
    engine = open_file(source.path, outputs, device)
    if precision == "fast" and engine.numbers not in ("fp16", "int8"):
        logger.info("%s runs as it was written; `export --precision fast` makes a faster one", source.path)
    return engine
