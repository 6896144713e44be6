"""Running a network on a frame pair."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from caffe_compat.backends.base import Precision
from caffe_compat.disk_cache import file_digest
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import PathLike
from caffe_compat.inference.batching import Batcher
from caffe_compat.inference.engine import Calibration, Engine, Signature, open_engine
from caffe_compat.inference.output_maps import OutputMaps, Size, place
from caffe_compat.inference.preprocessing import Preprocessing, check_size, resolve_info
from caffe_compat.media import Array, Map, Picture, size_text
from caffe_compat.media.flow import DIS_METHODS, FlowEstimator, dis_flow
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.images import resize
from caffe_compat.media.inputs import needs, network_input, role_of
from caffe_compat.models import ModelSource
from caffe_compat.schema.messages import Message
from caffe_compat.threads import ProcessLock

Maps = Mapping[str, Array]  # by role, what another model found in the frame

_MAP_MODELS = {"MOTION_BOUNDARY": "motion", "THREE_EDGES": "edges"}
_DIS_ESTIMATORS = {method: partial(dis_flow, method=method) for method in DIS_METHODS}
_BOX_LAYERS = ("DetectionOutput", "PriorBox", "YoloDetectionOutput", "Yolov3DetectionOutput")
_RESIZING_LAYERS = ("Interp", "Resample", "Downsample")
_REORDERING_LAYERS = ("Permute", "Reshape", "Flatten", "InnerProduct")


class UnsuitableModel(CaffeCompatError):
    """An error in the model or the options. It would recur for every picture, so it ends a job."""


@dataclass(frozen=True)
class _EngineArguments:
    """The arguments of `open_engine`, kept so that another process can open the engine again."""

    source: ModelSource
    device: str | None
    precision: Precision
    blob: str | None
    overrides: Preprocessing

    def open(self) -> Batcher:
        outputs, samples = [self.blob] if self.blob else None, calibration(self.source, self.overrides)
        return Batcher(open_engine(self.source, outputs, self.device, self.precision, samples))

    def digests(self) -> tuple[str | None, ...]:
        files = self.source.path, self.source.weights, *self.source.plugins
        return tuple(file_digest(path) if path and path.is_file() else None for path in files)


@lru_cache(maxsize=4)  # a pool pickles its function anew for each task
def _reopened(arguments: _EngineArguments, digests: tuple[str | None, ...]) -> Batcher:
    if arguments.digests() != digests:
        raise UnsuitableModel(f"{arguments.source.path}: the model's files have changed or gone since it was loaded")
    return arguments.open()


class Network:
    """Safe to call from several threads. A pickled copy opens the model's files again when it is first used."""

    def __init__(
        self,
        source: ModelSource,
        device: str | None = None,
        precision: Precision = "exact",
        blob: str | None = None,
        overrides: Preprocessing | None = None,
        resolution: int | None = None,
        gives_maps: bool = True,
    ) -> None:
        overrides = overrides or Preprocessing()
        self.origin = source.path.parent.name if source.built_in else str(source.path)
        arguments = _EngineArguments(source, device, precision, blob, overrides)
        self._opened: Batcher | None = arguments.open()
        self._arguments, self._digests = replace(arguments, source=source.absolute()), arguments.digests()
        self._lock = ProcessLock()
        self.info = resolve_info(self.engine.signature, str(source.path), overrides, resolution)
        self.resolution = resolution
        self.output = next(iter(self.engine.signature.outputs))
        self.gives_logits = bool(self.info.logits) and self.output == self.info.output
        self.needs = needs(self.info.input)
        self.estimate = _own_flow(self.info)
        layers = self.engine.signature.net.layer
        # A table may have the size of a coarse map.
        if gives_maps and (kind := last_upstream(layers, self.output, _BOX_LAYERS)):
            raise UnsuitableModel(
                f"{self.origin}: {self.output!r} comes from a {kind} layer and holds boxes, "
                "so it is no map of the picture; `predict` gives boxes"
            )
        self._is_resized = last_upstream(layers, self.output, _RESIZING_LAYERS + _REORDERING_LAYERS) in _RESIZING_LAYERS

    def __getstate__(self) -> dict[str, Any]:
        # Opening waits for the first use, because an error while unpickling would hang a pool.
        return vars(self) | {"_opened": None}

    @property
    def engine(self) -> Engine:
        return self._batcher.engine

    @property
    def _batcher(self) -> Batcher:
        with self._lock:
            self._opened = self._opened or _reopened(self._arguments, self._digests)
            return self._opened

    def output_for(self, blobs: dict[str, Array]) -> Array:
        """The output as it is, for preprocessed inputs. Neither has a batch axis."""
        return self._batcher(blobs)

    def run(self, pair: FramePair, maps: Maps | None = None, scale: float = 1) -> OutputMaps:
        pair = at_network_size(pair, self.info, self.resolution, scale)
        pair.estimate_together(self.needs)
        output = self._batcher(_blobs(self.info, pair, maps or {}))
        output = output[None] if output.ndim == 2 else output
        if output.ndim != 3:
            raise UnsuitableModel(
                f"{self.origin}: {self.output!r} has the shape {output.shape}, so it is no map; `predict` gives classes"
            )
        if not np.isfinite(output.sum(dtype=np.float64)):
            raise CaffeCompatError(f"{self.origin}: {self.output!r} holds NaN or infinite values")
        size = pair.image.shape[:2]
        placement = place(output.shape[1:], size, self.engine.signature.placements.get(self.output), self._is_resized)
        if placement is None:
            raise CaffeCompatError(
                f"{self.origin}: {self.output!r} is {size_text(output[0])}, which does not line up with its input "
                f"of {size_text(pair.image)}, so it is no map of the picture; pick a --blob that is, "
                "or use `predict` for classes"
            )
        return OutputMaps(output, size, placement)

    def map(
        self,
        pair: FramePair,
        maps: Maps | None = None,
        channel: int | None = None,
        sigmoid: bool = False,
        scale: float = 1,
    ) -> tuple[Map, Size]:
        """One channel of the output at the size of the network's input, and the resolution at which it was found."""
        output = self.run(pair, maps, scale)
        count = len(output.values)
        if (count > 1) if channel is None else not 0 <= channel < count:
            raise UnsuitableModel(
                f"{self.origin}: {self.output!r} has {count} channel(s): "
                f"pick one from 0 to {count - 1} with --channel, or use `segment` for label maps"
            )
        values = output.values[channel or 0]
        if sigmoid or self.gives_logits:
            values = np.tanh(values / 2) / 2 + 0.5  # the sigmoid, in a form that cannot overflow
        height, width = output.input_size
        return np.ascontiguousarray(output.resized(values, height, width)), output.resolution


class MapMaker:
    """The maps of another model, by default the one that it names, for a MOTION_BOUNDARY or THREE_EDGES input."""

    def __init__(
        self,
        info: Message,
        model: PathLike | None = None,
        weights: PathLike | None = None,
        device: str | None = None,
        precision: Precision = "exact",
    ) -> None:
        self.role = role_of(info)
        self.network = Network(
            ModelSource.find(model or info.model or _MAP_MODELS[self.role], weights), device, precision
        )
        if "maps" in self.network.needs or (self.role == "THREE_EDGES" and self.network.needs):
            raise CaffeCompatError(
                f"{self.network.origin} cannot make the {self.role} maps: it needs more than it gets"
            )
        self.needs = self.network.needs if self.role == "MOTION_BOUNDARY" else {"previous_image", "next_image"}
        self._recent: dict[bytes, Map] = {}
        self._lock = ProcessLock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recent": {}}

    def __call__(self, pair: FramePair) -> Array:
        if self.role == "MOTION_BOUNDARY":
            return self.network.map(pair)[0]
        return np.dstack([self._edges(frame) for frame in (pair.previous_image, pair.image, pair.next_image)])

    def _edges(self, frame: Picture) -> Map:
        """Every frame is asked for three times, by threads that may be some frames apart."""
        key = hashlib.sha256(np.ascontiguousarray(frame).data).digest() + repr(frame.shape).encode()
        with self._lock:
            if key not in self._recent:
                self._recent[key] = self.network.map(FramePair(frame))[0]
                if len(self._recent) > 8:
                    del self._recent[next(iter(self._recent))]
            return self._recent[key]


def at_network_size(pair: FramePair, info: Message, resolution: int | None = None, scale: float = 1) -> FramePair:
    """The frames at the size at which a ModelInfo's network runs. `scale` multiplies the shorter side, `resolution`."""
    return pair.resized(*network_size(pair.image, info, resolution, scale))


def network_size(image: Picture, info: Message, resolution: int | None = None, scale: float = 1) -> tuple[int, int]:
    if info.height:
        return info.height, info.width
    shorter = min(image.shape[:2])
    scale *= (resolution or min(shorter, info.max_resolution or shorter)) / shorter
    height, width = (max(1, round(side * scale)) for side in image.shape[:2])
    check_size(height, width)
    return height, width


def map_inputs(info: Message) -> list[Message]:
    """The InputInfos of a ModelInfo that take another model's maps."""
    return [each for each in info.input if role_of(each) in _MAP_MODELS]


def calibration(source: ModelSource, overrides: Preprocessing | None = None) -> Calibration:
    """How sample pictures become this model's inputs, for `fast` precision."""
    overrides = overrides or Preprocessing()
    makers: dict[str, Callable[[FramePair], Array]] = {}

    def prepare(signature: Signature, frame: Picture, next_frame: Picture) -> dict[str, Array]:
        info = resolve_info(signature, str(source.path), overrides)
        pair = at_network_size(FramePair(frame, next_frame, estimate=_own_flow(info)), info)
        makers.update({role_of(each): MapMaker(each) for each in map_inputs(info) if role_of(each) not in makers})
        blobs = _blobs(info, pair, {role: make(pair) for role, make in makers.items()})
        return {name: blob[None].astype(np.float32) for name, blob in blobs.items()}

    return Calibration(prepare, repr(overrides))


def last_upstream(layers: Iterable[Message], blob: str, types: Sequence[str]) -> str | None:
    """The type of the last layer among `types` on the way to `blob`. Where ways join, the first bottom's counts."""
    found: dict[str, str | None] = {}
    for layer in layers:
        inherited = next(filter(None, map(found.get, layer.bottom)), None)
        found |= dict.fromkeys(layer.top, layer.type if layer.type in types else inherited)
    return found.get(blob)


def _blobs(info: Message, pair: FramePair, maps: Maps) -> dict[str, Array]:
    maps = {role: resize(values, *pair.image.shape[:2]) for role, values in maps.items()}
    return {each.name: network_input(pair, each, maps, compact=True) for each in info.input}


def _own_flow(info: Message) -> FlowEstimator:
    if info.flow not in DIS_METHODS:
        raise CaffeCompatError(f"model_info's flow is one of {listing(DIS_METHODS)}, not {info.flow!r}")
    return _DIS_ESTIMATORS[info.flow]
