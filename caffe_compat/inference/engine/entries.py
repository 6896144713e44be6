"""What is asked of an engine, and what the cache keeps to open it again."""

import logging
from dataclasses import dataclass

from caffe_compat.converters.calibration import Calibration
from caffe_compat.converters.onnx_metadata import Metadata
from caffe_compat.inference.engine.base import Engine
from caffe_compat.inference.engine.cache import Entry
from caffe_compat.models import ModelSource
from caffe_compat.rewrites.storing import unpack_graph

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    source: ModelSource
    # Empty for the default output.
    outputs: tuple[str, ...]
    device: str
    device_was_named: bool
    # Only for fast precision.
    calibration: Calibration | None
    backend: str | None


def engine_from(entry: Entry, origin: str) -> Engine | None:
    """None if the entry says only that the network must run on torch. What converting told the user is told again."""
    facts = entry.facts
    if facts["backend"] == "torch":
        return None
    for level, note in facts.get("notes", ()):
        logger.log(level, "%s", note)
    if facts["backend"] == "onnxruntime":
        from caffe_compat.inference.engine.onnx_engine import open_specialised

        return open_specialised(entry.arrays["model"].tobytes(), origin, facts["outputs"])
    from caffe_compat.inference.engine.native.engine import NativeEngine

    metadata = Metadata.read(facts["metadata"])
    assert metadata is not None
    return NativeEngine(unpack_graph(facts["graph"], entry.arrays), metadata)
