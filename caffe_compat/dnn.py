"""OpenCV 4's interface to Caffe networks: `readNetFromCaffe` in place of `cv2.dnn.readNetFromCaffe`."""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.converters.weights.stored import Blob, Weights, layer_keys
from caffe_compat.disk_cache import file_digest
from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.files import PathLike
from caffe_compat.inference.editable_net import EditableNet
from caffe_compat.schema.definition import Definition, define
from caffe_compat.schema.messages import Message, copied, pb
from caffe_compat.schema.state import active_layers, net_state
from caffe_compat.schema.text import read_message

__all__ = ["Layer", "Net", "readNet", "readNetFromCaffe", "registerLayer", "unregisterLayer"]

FileOrBuffer = PathLike | bytes | bytearray | memoryview | np.ndarray[Any, Any]

# By layer type, the classes that have been registered for it; the last one counts.
_registered: dict[str, list[type]] = {}


def readNetFromCaffe(
    prototxt: FileOrBuffer = "",
    caffeModel: FileOrBuffer | None = None,
    *,
    bufferProto: FileOrBuffer = "",
    bufferModel: FileOrBuffer | None = None,
    device: str | None = None,
    dialect: str | None = None,
) -> Net:
    """A network from two paths, or from the files' contents. The files are not needed afterwards.

    Args:
        device: "cpu", "cuda" or "cuda:N"; by default a GPU if there is one.
        dialect: The fork that the prototxt was written for; by default the one that the files show, or else "bvlc".

    Raises:
        CaffeCompatError: Where OpenCV would raise cv2.error.
    """
    with tempfile.TemporaryDirectory() as folder:
        text = _as_file(prototxt, folder, "bufferProto") or _as_file(bufferProto, folder, "bufferProto")
        stored = _as_file(caffeModel, folder, "bufferModel") or _as_file(bufferModel, folder, "bufferModel")
        if text is None:
            raise CaffeCompatError("a Caffe network needs its prototxt")
        parsed = read_message(text, pb.NetParameter)
        weights = read_weights(stored) if stored else Weights({}, "an empty caffemodel")
        digest = file_digest(stored) if stored else ""
        origin, weights.origin = (str(each).removeprefix(folder + os.sep) for each in (text, weights.origin))
    chosen = dialect or parsed.model_info.dialect
    definition = define(parsed, origin, chosen or "bvlc", weights.types.values())
    if definition.written_for and not chosen:
        definition = define(parsed, origin, None, weights.types.values())
    return Net(EditableNet(_as_opencv_reads(definition), weights, digest, device), parsed)


def readNet(*arguments: Any, device: str | None = None, dialect: str | None = None, **named: Any) -> Net:
    """As `cv2.dnn.readNet(model, config, framework)` or `(framework, bufferModel, bufferConfig)`, for Caffe only."""
    if (files := caffe_files(*arguments, **named)) is None:
        raise CaffeCompatError("readNet reads a .prototxt and a .caffemodel, or other names with the framework 'caffe'")
    return readNetFromCaffe(*files, device=device, dialect=dialect)


def caffe_files(
    model: Any = "", config: Any = "", framework: Any = "", *_: Any, **named: Any
) -> tuple[Any, Any] | None:
    """The prototxt and the weights among `cv2.dnn.readNet`'s arguments, or None if those are not Caffe's."""
    if "bufferModel" in named or not isinstance(config, str | os.PathLike | None):
        kind = framework if "bufferModel" in named and not model else model
        buffers = named.get("bufferConfig", framework), named.get("bufferModel", config)
        return buffers if kind.lower() == "caffe" else None
    suffixes = [Path(each or "").suffix.lower() for each in (model, config)]
    if framework.lower() != "caffe" and {".prototxt", ".caffemodel"}.isdisjoint(suffixes):
        return None
    return (model, config) if suffixes[0] == ".prototxt" or suffixes[1] == ".caffemodel" else (config, model)


def registerLayer(type: str, layer_class: type) -> None:
    """As `cv2.dnn_registerLayer`, for a "Crop" that keeps the middle. A network that needs any other is refused."""
    _registered.setdefault(type, []).append(layer_class)


def unregisterLayer(type: str) -> None:
    del _registered.get(type, [])[-1:]


@dataclass(eq=False)
class Layer:
    """What `Net.getLayer` gives. Assigning a list of arrays to `blobs` changes the network's weights."""

    name: str
    type: str
    _net: Net
    _spec: Message
    # Its weights' key.
    _key: str

    @property
    def blobs(self) -> tuple[Blob, ...]:
        """Copies, as in OpenCV."""
        model = self._net._model
        blobs = model.written.get(self._key, model.weights.blobs.get(self._key, ()))
        return tuple(_as_mat(blob.copy()) for blob in blobs)

    @blobs.setter
    def blobs(self, blobs: Sequence[ArrayLike]) -> None:
        model, arrays = self._net._model, [np.array(blob, np.float32) for blob in blobs]
        self._net._model = replace(model, written={**model.written, self._key: arrays})


class Net:
    """The methods of `cv2.dnn.Net` that scripts use. Layers have OpenCV's names, and ids from 1; 0 is the input.

    Names, ids and output shapes are those of OpenCV 4.14. So a convolution is called by its top, a table of detections
    goes by falling score and is filled up with zeros to `keep_top_k` rows, and a PriorBox that does not say clips.

    It has `setInput`, with a scale and a mean and at any size that the layers allow; `forward`, by no, one or several
    names; `forwardAndRetrieve`; `getLayerNames`, `getLayerId`, `getLayer`, `getLayerTypes`, `getLayersCount`,
    `getUnconnectedOutLayers`, `getUnconnectedOutLayersNames` and `empty`. Weights are read and set through
    `getLayer(id).blobs`, `getParam` and `setParam`. `getPerfProfile` gives the whole pass's time to the last layer.
    `setPreferableBackend`, `setPreferableTarget`, `enableFusion` and `enableWinograd` have no effect.
    """

    def __init__(self, model: EditableNet, parsed: Message) -> None:
        """`parsed` is the prototxt as it was written, before forks' types were renamed."""
        types = {(spec.source_line, spec.name): spec.type for spec in parsed.layer}
        self._model, self._definition = model, model.definition
        specs = model.definition.proto.layer
        self._input_names = [top for spec in specs if _is_input(spec) for top in spec.top]
        self._layers = [Layer("_input", "", self, pb.LayerParameter(top=self._input_names), "")]
        seen: Counter[str] = Counter()
        for spec, key in zip(specs, layer_keys(spec.name for spec in specs), strict=True):
            if not _is_input(spec):
                name = f"{spec.name}_{seen[spec.name]}" if seen[spec.name] else spec.name
                seen[spec.name] += 1
                kind = types.get((spec.source_line, spec.name), spec.type)
                # OpenCV calls a convolution by its top.
                name = spec.top[0] if kind == "Convolution" and spec.top else name
                self._layers.append(Layer(name, kind, self, spec, key))
        self._ids = {layer.name: index for index, layer in enumerate(self._layers)}
        # Scripts for older versions call a convolution by its name in the prototxt.
        self._old_ids = {layer._spec.name or layer.name: index for index, layer in enumerate(self._layers)}
        self._inputs: dict[str, Blob] = {}
        self._custom: dict[str, type] = {}
        self._ticks = 0

    def setInput(self, blob: ArrayLike, name: str = "", scalefactor: float = 1.0, mean: ArrayLike = 0) -> None:
        """The input `name`, by default the first, becomes (blob - mean) * scalefactor.

        As with any of OpenCV's scalars, the channels that `mean` has no number for get 0.
        """
        if (name := name or next(iter(self._input_names), "")) not in self._input_names:
            raise CaffeCompatError(
                f"{self._definition.origin}: no input {name!r}; there is {listing(self._input_names)}"
            )
        values = _as_mat(np.array(blob, np.float32))
        if np.any(mean):
            for channel, value in enumerate(np.ravel(mean)[: values.shape[1]]):
                values[:, channel] -= np.float32(value)
        if scalefactor != 1:
            values *= np.float32(scalefactor)
        self._inputs[name] = values

    def forward(
        self, outputName: str | Sequence[str] | None = None, *, outBlobNames: Sequence[str] | None = None
    ) -> Any:
        """The first top of the named layer, by default the last layer. For a list of names, a tuple of them."""
        names = outputName if outBlobNames is None else outBlobNames
        if names is None or isinstance(names, str):
            return self._run([names or ""], 1)[0][0]
        return tuple(tops[0] for tops in self._run(list(names) or [""], 1))

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Blob, ...], ...]:
        """All the tops of each named layer."""
        return self._run(outBlobNames, None)

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self._layers[1:])

    def getLayerId(self, layer: str) -> int:
        """-1 if there is no such layer."""
        return self._ids.get(layer, -1)

    def getLayer(self, layerId: int | str = -1, layerName: str = "") -> Layer:
        wanted = layerName or layerId
        index = (self._ids.get(wanted) or self._old_ids.get(wanted, -1)) if isinstance(wanted, str) else wanted
        if not 0 <= index < len(self._layers):
            raise CaffeCompatError(f"{self._definition.origin}: no layer {wanted!r}.{suggest(str(wanted), self._ids)}")
        return self._layers[index]

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({layer.type or "__NetInputLayer__" for layer in self._layers}))

    def getLayersCount(self, layerType: str) -> int:
        return sum(layer.type == layerType for layer in self._layers)

    def getUnconnectedOutLayers(self) -> np.ndarray[Any, np.dtype[np.int32]]:
        read = {name for layer in self._layers for name in layer._spec.bottom}
        return np.flatnonzero([read.isdisjoint(layer._spec.top) for layer in self._layers[1:]]).astype(np.int32) + 1

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._layers[index].name for index in self.getUnconnectedOutLayers())

    def getParam(self, layer: int | str, numParam: int = 0) -> Blob:
        return self.getLayer(layer).blobs[numParam]

    def setParam(self, layer: int | str, numParam: int, blob: ArrayLike) -> None:
        blobs: list[ArrayLike] = list(self.getLayer(layer).blobs)
        blobs[numParam] = blob
        self.getLayer(layer).blobs = blobs

    def getPerfProfile(self) -> tuple[int, np.ndarray[Any, np.dtype[np.float64]]]:
        """The last pass in ticks of `cv2.getTickFrequency`. Layers are fused, so the last one is given all of it."""
        timings = np.zeros(len(self._layers) - 1)
        timings[-1:] = self._ticks
        return self._ticks, timings

    def empty(self) -> bool:
        return False

    def setPreferableBackend(self, backendId: int) -> None:
        """Has no effect: the fastest back end is used."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Has no effect: `readNetFromCaffe` takes the device."""

    def enableFusion(self, fusion: bool) -> None:
        """Has no effect."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Has no effect."""

    def _run(self, names: Sequence[str], most_tops: int | None) -> tuple[tuple[Blob, ...], ...]:
        import cv2

        if not self._inputs:
            raise CaffeCompatError(f"{self._definition.origin}: call setInput before forward")
        self._adopt_registered_layers()
        specs = [self.getLayer(name or len(self._layers) - 1)._spec for name in names]
        # A layer without tops, such as Silence, passes its bottoms on.
        tops = [(spec.top or spec.bottom)[:most_tops] for spec in specs]
        start = time.perf_counter()
        blobs = self._model.run(self._inputs, [name for each in tops for name in each])
        self._ticks = round((time.perf_counter() - start) * cv2.getTickFrequency())
        images = len(next(iter(self._inputs.values())))
        return tuple(
            tuple(_as_opencv_gives(blobs[name], spec, images) for name in each)
            for spec, each in zip(specs, tops, strict=True)
        )

    def _adopt_registered_layers(self) -> None:
        """Scripts register their classes before or after they read the network."""
        used = self.getLayerTypes() if _registered else ()
        custom = {kind: classes[-1] for kind, classes in _registered.items() if classes and kind in used}
        if custom.items() <= self._custom.items():
            return
        for kind, layer_class in custom.items():
            if kind != "Crop" or not _keeps_the_middle(layer_class):
                raise CaffeCompatError(
                    f"{self._definition.origin}: cannot run the class {layer_class.__name__} for its {kind} layers: "
                    "only a Crop that keeps the middle is understood. Leave it out to use the built-in layer, "
                    "or write it as a torch module for caffe_compat.register_layer"
                )
        proto = copied(self._definition.proto)
        for spec in proto.layer:
            if spec.type in ("Crop", "AutoCrop"):
                spec.type = "CentredCrop"
                spec.ClearField("crop_param")
        self._model = replace(self._model, definition=replace(self._definition, proto=proto))
        self._custom = custom


def _as_file(source: FileOrBuffer | None, folder: str, name: str) -> Path | None:
    """A buffer is written into `folder`. None for an empty argument."""
    if source is None or isinstance(source, str | os.PathLike):
        return Path(source) if source else None
    return Path(folder, name) if Path(folder, name).write_bytes(bytes(source)) else None


def _is_input(spec: Message) -> bool:
    return bool(not spec.bottom and spec.type not in ("DummyData", "Parameter"))


def _as_opencv_reads(definition: Definition) -> Definition:
    """The test network with no layer working in place, so that each one's result can be asked for."""
    proto = copied(definition.proto)
    specs = active_layers(proto, net_state(proto, "test"))
    latest: dict[str, str] = {}
    for index, spec in enumerate(specs):
        if spec.type == "PriorBox" and not spec.prior_box_param.HasField("clip"):
            spec.prior_box_param.clip = True  # OpenCV's default is the opposite of the SSD fork's
        in_place = set(spec.bottom)
        spec.bottom[:] = [latest.get(name, name) for name in spec.bottom]
        latest |= {name: f"{name}@{index}" for name in spec.top if name in in_place}
        spec.top[:] = [latest.get(name, name) for name in spec.top]
    del proto.layer[:]
    proto.layer.extend(specs)
    proto.model_info.ClearField("input")  # scripts fill the inputs, and some of those described may be other stages'
    return replace(definition, proto=proto)


def _keeps_the_middle(layer_class: type) -> bool:
    """Whether a class of OpenCV's custom-layer protocol crops as CentredCrop does, for odd and even margins."""
    for height, width, rows, columns in ((9, 12, 4, 6), (90, 75, 16, 8), (7, 8, 7, 5)):
        x = np.arange(height * width, dtype=np.float32).reshape(1, 1, height, width)
        reference = np.zeros((1, 1, rows, columns), np.float32)
        layer = layer_class({}, [])
        layer.getMemoryShapes([list(x.shape), list(reference.shape)])
        top, left = (height - rows) // 2, (width - columns) // 2
        if not np.array_equal(layer.forward([x.copy(), reference])[0], x[..., top : top + rows, left : left + columns]):
            return False
    return True


def _as_mat(blob: Blob) -> Blob:
    """OpenCV 4's arrays have at least two axes."""
    return blob.reshape(-1, 1) if blob.ndim < 2 else blob


def _as_opencv_gives(blob: Blob, spec: Message, images: int) -> Blob:
    """A table of detections has `keep_top_k` rows for each image, of which the spare ones are zeros.

    Its rows go by image and then by falling score, where Caffe groups them by class.
    """
    if spec.type != "DetectionOutput":
        return np.ascontiguousarray(_as_mat(blob))
    rows = blob[0, 0][blob[0, 0, :, 1] >= 0]
    length = max(images * spec.detection_output_param.keep_top_k, len(rows), 1)
    table = np.zeros((1, 1, length, blob.shape[-1]), np.float32)
    table[0, 0, : len(rows)] = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]
    return table
