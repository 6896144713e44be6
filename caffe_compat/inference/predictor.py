"""Classes and boxes from pictures."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NotRequired, TypedDict

import cv2
import numpy as np

from caffe_compat.backends.base import Precision
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike
from caffe_compat.inference.label_files import read_label_file
from caffe_compat.inference.network import Network, UnsuitableModel, last_upstream, network_size
from caffe_compat.inference.preprocessing import Preprocessing
from caffe_compat.media import Array, Picture
from caffe_compat.media.captions import Caption, captioned
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.images import ImageLike, as_picture
from caffe_compat.media.inputs import mean_and_scale, network_input, role_of
from caffe_compat.media.pictures import class_color
from caffe_compat.models import ModelSource
from caffe_compat.schema.messages import enum_name, pb
from caffe_compat.schema.text import read_message

logger = logging.getLogger(__name__)

Prediction = TypedDict("Prediction", {"class": int, "label": str, "score": float, "box": NotRequired[list[float]]})

IMAGENET_BGR_MEAN = (104.0, 117.0, 123.0)
_DEFAULT_TOP, _DEFAULT_BOX_THRESHOLD = 5, 0.5
_PROBABILITY_LAYERS = ("Softmax", "Sigmoid")
_SCORING_LAYERS = (*_PROBABILITY_LAYERS, "InnerProduct", "Convolution", "ArgMax", "LegacyArgMax")
_BACKGROUND = re.compile(r"background|^\W*(bg|none.*|unlabell?ed|n/a|)\W*$", re.IGNORECASE)


class Predictor:
    """`predictor(image)` gives a classifier's best classes or a detector's boxes, best first.

    Each is a dict of "class", "label" and "score", and from a detector "box": left, top, right and bottom in the
    picture's pixels. One instance may be used from several threads and processes.

    Args:
        model: A prototxt or an ONNX file.
        weights, device, precision, dialect, preprocessing: As for `Detector`.
        labels: A text file with a line for each class, a labelmap, or the names themselves.
        top: The most predictions for a picture. By default 5 classes, or all boxes.
        threshold: The least score. By default 0 for classes and 0.5 for boxes.
        blob: The blob with the scores or the boxes, if it is not the last.
        resolution: The shorter side at which the network runs. By default pictures are stretched to its input's size.

    Raises:
        CaffeCompatError: The network gives neither classes nor boxes, or the number of labels is wrong.
    """

    def __init__(
        self,
        model: PathLike | ModelSource,
        weights: PathLike | None = None,
        device: str | None = None,
        precision: Precision = "exact",
        *,
        labels: PathLike | list[str] | tuple[str, ...] | None = None,
        top: int | None = None,
        threshold: float | None = None,
        dialect: str | None = None,
        blob: str | None = None,
        resolution: int | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        if top is not None and top < 1:
            raise CaffeCompatError(f"top is a number of predictions from 1 up, not {top}")
        if threshold is not None and not 0 <= threshold <= 1:
            raise CaffeCompatError(f"the threshold is a score from 0 to 1, not {threshold:g}")
        names = list(labels) if isinstance(labels, list | tuple) else labels and read_label_file(labels)
        source, overrides = ModelSource.of(model, weights, dialect), preprocessing or Preprocessing()
        self.network = Network(source, device, "exact", blob, overrides, resolution, gives_maps=False)
        self._signature, self._mean_picture = self.network.engine.signature, overrides.mean_picture
        shape = self._signature.outputs[self.network.output]
        self.gives_boxes = len(shape) == 4 and (shape[:2], shape[3]) == ((1, 1), 7)
        self._last_layer = last_upstream(self._signature.net.layer, self.network.output, _SCORING_LAYERS) or ""
        self._check_network()
        # One score is that of class 1, against class 0.
        count = _detector_classes(source) if self.gives_boxes else max(2, math.prod(shape[1:]))
        self.labels = self._numbered(names or list(self.network.info.class_name), count)
        self.top = top or (None if self.gives_boxes else _DEFAULT_TOP)
        self.threshold = _DEFAULT_BOX_THRESHOLD * self.gives_boxes if threshold is None else threshold

        overrides = self._with_defaults(overrides, count)
        if precision == "exact":
            overrides.apply(self.network.info)
        else:  # its calibration must see the defaults too
            self.network = Network(source, device, precision, blob, overrides, resolution, gives_maps=False)

    def __call__(self, image: ImageLike) -> list[Prediction]:
        """The predictions for a path, a PIL image or an RGB uint8 array."""
        picture = as_picture(image)
        output = self.network.output_for({self.network.info.input[0].name: self._blob(picture)})
        if np.isnan(output).any():
            raise CaffeCompatError(f"{self.network.origin}: {self.network.output!r} holds NaN values")
        if self.gives_boxes:
            rows = output.reshape(-1, 7)
            rows = rows[(rows[:, 0] == 0) & (rows[:, 1] >= 0) & (rows[:, 2] > 0)]
            classes, scores = rows[:, 1].astype(int), rows[:, 2]
        else:
            scores = self._probabilities(output)
            classes = np.arange(len(scores))
        predictions = []
        for index in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= self.threshold)][: self.top]:
            number, score = int(classes[index]), float(f"{scores[index]:.6g}")
            found: Prediction = {"class": number, "label": self.labels.get(number, str(number)), "score": score}
            if self.gives_boxes:
                corners = rows[index, 3:].reshape(2, 2).clip(0, 1) * picture.shape[1::-1]
                found["box"] = np.sort(corners, axis=0).round(2).ravel().tolist()
            predictions.append(found)
        return predictions

    @staticmethod
    def picture(predictions: Sequence[Prediction], over: ImageLike) -> Picture:
        """An RGB copy of the picture with the boxes, or the list of classes, drawn on it."""
        captions = [
            Caption(
                f"{' '.join(each['label'].split())} {each['score']:.2f}", class_color(each["class"]), each.get("box")
            )
            for each in predictions
        ]
        return captioned(as_picture(over), captions)

    def _check_network(self) -> None:
        origin, output = self.network.origin, self.network.output
        if list(map(role_of, self.network.info.input)) != ["IMAGE"]:
            raise UnsuitableModel(f"{origin}: predict runs networks that take one picture; try `detect` or `segment`")
        if not self.gives_boxes:
            self._require_scores(self._signature.outputs[output][1:])
            if self._last_layer.endswith("ArgMax"):
                raise UnsuitableModel(f"{origin}: {output!r} comes from an ArgMax; name the scores with --blob")

    def _require_scores(self, shape: Sequence[int]) -> None:
        if sum(size > 1 for size in shape) > 1:
            raise UnsuitableModel(
                f"{self.network.origin}: {self.network.output!r} has the shape {tuple(shape)}, so it holds "
                "neither class scores nor a DetectionOutput's boxes; pick another --blob, or use `detect` or `segment`"
            )

    def _numbered(self, names: list[str] | dict[int, str], count: int | None) -> dict[int, str]:
        """A detector's list may leave out the background, and a classifier's may count from 1."""
        if isinstance(names, dict):
            if self.gives_boxes or max(names) < (count or 0):
                return names
            names = [names[number] for number in sorted(names)]
        if not names:
            return {}
        first = int(not _BACKGROUND.search(names[0])) if count is None else count - len(names)
        if first not in (0, self.gives_boxes):
            with_background = " with the background" * self.gives_boxes
            raise CaffeCompatError(
                f"{len(names)} classes are named, but {self.network.origin} has {count}{with_background}"
            )
        return dict(enumerate(names, first))

    def _with_defaults(self, overrides: Preprocessing, count: int | None) -> Preprocessing:
        """The size that the prototxt declares, and a mean if nothing says how the picture is prepared."""
        info, layers = self.network.info, self._signature.net.layer
        picture = info.input[0]
        size = self._signature.inputs[picture.name][2:]
        if not (info.height or self.network.resolution) and min(size, default=1) > 1:  # a foreign free size reads as 1
            overrides = replace(overrides, size=(size[0], size[1]))
        if picture.mean or picture.scale or self._signature.model_info.input or not layers:
            return overrides
        # The SSD fork keeps the mean there, to draw its boxes on the picture.
        for stated in (each.transform_param for each in layers if each.type == "DetectionOutput"):
            if stated.mean_value:
                return replace(overrides, mean=tuple(stated.mean_value), scale=(stated.scale,))
        first_reader = next((each.type for each in layers if picture.name in each.bottom), "")
        if (count, enum_name(picture, "channels"), first_reader) == (1000, "BGR", "Convolution"):
            logger.info("No mean is given, so ImageNet's is used: --mean 104,117,123")
            return replace(overrides, mean=IMAGENET_BGR_MEAN)
        logger.info("No mean or scale is given, so the network gets values from 0 to 255; see --mean and --input-scale")
        return overrides

    def _blob(self, picture: Picture) -> Array:
        height, width = network_size(picture, self.network.info, self.network.resolution)
        # Bilinear even where it shrinks, as in Caffe's data layers, which the network was trained with.
        resized = np.asarray(cv2.resize(picture, (width, height)), np.uint8)
        info, mean = self.network.info.input[0], self._mean_picture
        blob = network_input(FramePair(resized), info, compact=mean is None)
        if mean is not None and mean.shape[1:] == blob.shape[1:]:
            average, scale = (np.reshape(each, (-1, 1, 1)) for each in mean_and_scale(info))
            blob -= (mean - average) * scale
        return blob

    def _probabilities(self, output: Array) -> Array:
        self._require_scores(output.shape)
        values = output.astype(np.float64).ravel()
        if self._signature.net.layer:
            are_logits = self._last_layer not in _PROBABILITY_LAYERS
        else:  # another tool's ONNX file
            are_logits = bool(
                values.min() < 0 or values.max() > 1 or (len(values) > 1 and abs(values.sum() - 1) > 0.01)
            )
        if self.network.gives_logits or (are_logits and len(values) == 1):
            values = np.tanh(values / 2) / 2 + 0.5  # the sigmoid, in a form that cannot overflow
        elif are_logits:
            values = np.exp(values - values.max())
            values /= values.sum()
        return np.append(1 - values, values) if len(values) == 1 else values


def _detector_classes(source: ModelSource) -> int | None:
    """How many class numbers a detector has, with the background's. An ONNX file does not tell."""
    for layer in reversed(() if source.is_onnx else read_message(source.path, pb.NetParameter).layer):
        for field, settings in layer.ListFields():
            if field.name.endswith("detection_output_param"):
                return int(settings.num_classes + field.name.startswith("yolo"))  # YOLO's classes start at 1
    return None
