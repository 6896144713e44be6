"""Converted networks on disk: what an entry is filed under, and opening an engine from one."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from caffe_compat import disk_cache
from caffe_compat.backends.base import Engine
from caffe_compat.backends.devices import processor_features
from caffe_compat.backends.native.suitability import machine_obstacle
from caffe_compat.calibration import Calibration
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.graph.storing import unpack_graph
from caffe_compat.models import ModelSource

if TYPE_CHECKING:
    from caffe_compat.net import Net

logger = logging.getLogger(__name__)

KIND = "graphs"


@dataclass(frozen=True)
class NetBuilder:
    """Makes a network that is not what its files hold. `key` must change whenever that network would."""

    build: Callable[[], Net]
    key: str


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
    builder: NetBuilder | None = None

    def key(self) -> str | None:
        """None where nothing is cached: torch has nothing to convert, and we cannot know what a plugin depends on."""
        source = self.source
        if self.device != "cpu" or self.backend == "torch" or source.plugins:
            return None
        files = () if self.builder else (source.path, source.weights_file(download=False))
        if not all(path is None or path.is_file() for path in files):
            return None  # loading says what is wrong, and a pipe can be read only once
        runtime = find_spec("onnxruntime")  # its first file changes with its version
        return disk_cache.make_key(
            [path and disk_cache.file_digest(Path(path)) for path in (*files, runtime and runtime.origin)],
            self.builder and self.builder.key,
            replace(source, path=Path(), weights=None),
            self.outputs,
            self.calibration and self.calibration.key,
            self.backend,
            sorted(processor_features()),
            machine_obstacle(),
            _replaced_layer_types(),
        )


def _replaced_layer_types() -> list[str]:
    """A program may have put a layer of its own in place of ours, but only if it has imported the layers."""
    registry = sys.modules.get("caffe_compat.layers.registry")
    return sorted(name for name, kind in (registry.LAYER_TYPES if registry else {}).items() if not kind.built_in)


def engine_from(entry: disk_cache.Entry, origin: str) -> Engine:
    """What converting told the user is told again."""
    facts = entry.facts
    for level, note in facts["notes"]:
        logger.log(level, "%s", note)
    graph, metadata = unpack_graph(facts["graph"], entry.arrays), Metadata.read(facts["metadata"])
    assert metadata is not None
    if facts["backend"] == "onnxruntime":
        from caffe_compat.backends.onnx_engine import open_specialised

        return open_specialised(entry.arrays["model"].tobytes(), origin, graph, metadata)
    from caffe_compat.backends.native.engine import NativeEngine

    return NativeEngine(graph, metadata)
