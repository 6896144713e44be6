"""Label maps from pictures and video."""

import re
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from caffe_compat.backends.base import Precision
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import PathLike, read_text
from caffe_compat.inference.frame_model import FrameModel
from caffe_compat.inference.network import Maps, UnsuitableModel
from caffe_compat.inference.output_maps import OutputMaps
from caffe_compat.media import Labels, Picture
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.pictures import Color, blend, legend, palette
from caffe_compat.models import ModelSource

MAX_CLASSES = 2**16
# As a share of the frame: 200 pixels of 854x480. Smaller regions get no box.
_SMALLEST_OBJECT = 0.0005
_CLASS_LINE = re.compile(r"(.*?)[\s,;]*(#[0-9a-fA-F]{6})?")


class Segmenter(FrameModel):
    """Labels each pixel: `segmenter(image)` is int32 (H, W), the number of the class with the highest score.

    An output of one channel is an ArgMax's class numbers, or the probability of class 1.

    Args:
        model, weights, device, precision: As for `Detector`.
        classes: A text file with a line for each class: its name, and optionally a colour as #rrggbb.
        options: Those of `FrameModel`.

    Raises:
        CaffeCompatError: A file cannot be read, the weights do not fit, or too few classes are named.
    """

    def __init__(
        self,
        model: PathLike | ModelSource,
        weights: PathLike | None = None,
        device: str | None = None,
        precision: Precision = "exact",
        *,
        classes: PathLike | None = None,
        **options: Any,
    ) -> None:
        listed = None if classes is None else read_classes(classes)
        super().__init__(model, weights, device, precision, **options)
        names, colors = listed or (self.network.info.class_name, self.network.info.class_color)
        channels = self.network.engine.signature.outputs[self.network.output][1:2]
        count = max(len(names), 2, *channels)
        if names and len(names) < count:
            raise CaffeCompatError(
                f"{classes or self.network.origin}: {len(names)} classes are named, but there are {count}"
            )
        self.names = list(names) or [""] * count
        with located(classes or self.network.origin):
            self._chosen = {index: _color(text) for index, text in enumerate(colors) if text}
        self._colors = palette(count, self._chosen)

    def picture(self, labels: Labels, over: Picture | None = None) -> Picture:
        """A result in the colours of the legend, blended `over` its frame if given."""
        colored = self._colors_for(labels).take(labels, axis=0)
        return colored if over is None else blend(over, colored)

    def objects(self, labels: Labels) -> list[dict[str, Any]]:
        """The connected regions of a result, largest first, each with its `class`, `label`, `pixels` and `box`.

        A box is [x0, y0, x1, y1], with x1 and y1 just outside it. Specks and the background, class 0 if it has that
        name or there are only two classes, are left out.
        """
        has_background = len(self._colors) == 2 or self.names[0].lower() == "background"
        found = []
        for number in np.flatnonzero(np.bincount(labels.ravel())).tolist():
            if number or not has_background:
                name = (self.names[number] if number < len(self.names) else "") or str(number)
                regions = cv2.connectedComponentsWithStats((labels == number).view(np.uint8))[2][1:]
                found += [
                    {"class": number, "label": name, "pixels": pixels, "box": [x, y, x + width, y + height]}
                    for x, y, width, height, pixels in regions.tolist()
                    if pixels >= _SMALLEST_OBJECT * labels.size
                ]
        return sorted(found, key=lambda each: -each["pixels"])

    def legend(self) -> Picture:
        """Each class's colour and name. Where the model does not tell their number, it covers those seen so far."""
        return legend([*self.names, *[""] * (len(self._colors) - len(self.names))], self._colors)

    def _colors_for(self, labels: Labels) -> Picture:
        colors, count = self._colors, int(labels.max()) + 1
        if count > len(colors):
            colors = palette(count, self._chosen)
            self._colors = max(colors, self._colors, key=len)
        return colors

    def _result(self, pair: FramePair, maps: Maps) -> Labels:
        labels = self._labels(pair, maps)
        if least := self.network.info.smallest_region * labels.size:
            for number in np.flatnonzero(np.bincount(labels.ravel())[1:]) + 1:
                _, regions, facts, _ = cv2.connectedComponentsWithStats((inside := labels == number).view(np.uint8))
                labels[(facts[:, cv2.CC_STAT_AREA] < least).take(regions) & inside] = 0
        return labels

    def _labels(self, pair: FramePair, maps: Maps) -> Labels:
        scores = self.network.run(pair, maps)
        height, width = pair.image.shape[:2]
        if len(scores.values) > 1:
            return _best_class(scores, height, width)
        values = scores.values[0]
        if self.network.gives_logits:
            return (scores.resized(values, height, width) > 0).astype(np.int32)
        whole = np.rint(values)
        if values.min() < 0 or values.max() >= MAX_CLASSES or (values.max() > 1 and (whole != values).any()):
            raise UnsuitableModel(
                f"{self.network.origin}: {self.network.output!r} holds no scores, class numbers or probabilities"
            )
        labels: Labels = scores.resized(whole, height, width, nearest=True).astype(np.int32)
        self._colors_for(labels)
        return labels


def _best_class(scores: OutputMaps, height: int, width: int) -> Labels:
    """Scores are resized before they are compared, for smooth outlines; a class at a time, to keep memory small."""
    best, labels = scores.resized(scores.values[0], height, width).copy(), np.zeros((height, width), np.int32)
    for index in range(1, len(scores.values)):
        score = scores.resized(scores.values[index], height, width)
        np.putmask(labels, score > best, index)
        np.maximum(best, score, out=best)
    return labels


def read_classes(path: PathLike) -> tuple[Sequence[str], Sequence[str]]:
    lines = [line.strip() for line in read_text(path, 1 << 20).split("\n") if line.strip()]
    if not lines:
        raise CaffeCompatError(f"{path}: expected a line for each class")
    parts = [match.groups("") for line in lines if (match := _CLASS_LINE.fullmatch(line))]
    return [name for name, _ in parts], [color for _, color in parts]


def _color(text: str) -> Color:
    if not re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        raise CaffeCompatError(f"a class's colour is written as #rrggbb, not {text!r}")
    red, green, blue = bytes.fromhex(text[1:])
    return red, green, blue
