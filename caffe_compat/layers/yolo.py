"""The layers of the YOLO forks."""

import math

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer, refuse_fields, require_positive
from caffe_compat.layers.boxes import (
    add_constants,
    boxes_around,
    by_anchor,
    columns,
    just_below,
    map_size,
    pixel_places,
)
from caffe_compat.layers.combining import concatenated
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.shaping import reshaped, shuffled_channels
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.messages import Message
from caffe_compat.schema.shapes import Shape, require_pictures, show_shape


def _predictions(x: Value, anchors: int, values: int) -> Value:
    require_pictures(x.shape)
    if x.shape[1] != anchors * values:
        raise CaffeCompatError(f"{anchors} anchors of {values} values do not suit the bottom, {show_shape(x.shape)}")
    return by_anchor(x, anchors, values)


def _sigmoid(x: Value) -> Value:
    return apply(ops.Sigmoid(), x)


@built_in("Reorg")
class Reorg(GraphLayer):
    """Darknet's trade of rows and columns for channels. Its order is not that of a space-to-depth."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.reorg_param
        require_positive(settings, "stride")
        self.stride: int = settings.stride
        self.shuffle = shuffled_channels(bottoms[0], self.stride**2) if settings.reverse else None

    def forward(self, x: Value) -> Value:
        require_pictures(x.shape)
        step = self.stride
        if self.shuffle:
            return apply(ops.DepthToSpace(step), apply(self.shuffle, x))
        # Darknet reads the bottom as if it were this large, and writes the top as if it had the bottom's shape.
        wide = apply(ops.ReshapeLike((1, 1, step, step), (1, step**2, 1, 1)), x, x)
        squares = apply(ops.Reshape((-1, step), 2, 3), apply(ops.Reshape((-1, step), 3, 4), wide))
        stacked = apply(ops.Transpose((0, 3, 5, 1, 2, 4)), squares)
        return apply(ops.ReshapeLike((1, step**2, 1, 1), (1, 1, step, step)), stacked, x)


@built_in("Region")
class Region(GraphLayer):
    """YOLOv2's activations, in the bottom's shape: a sigmoid for the objectness, and a softmax for the classes.

    With `num`, the centres get a sigmoid too. Without it the values are channels-last, and `softmax` is optional.
    """

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.region_param
        self.planar: bool = settings.HasField("num")
        require_positive(settings, "classes", "num" if self.planar else "boxes_of_each_grid")
        refuse_fields(settings, "coords", *["boxes_of_each_grid"] * self.planar)
        self.anchors: int = settings.num if self.planar else settings.boxes_of_each_grid
        self.values, self.softmax = 5 + settings.classes, settings.softmax or self.planar

    def forward(self, x: Value) -> Value:
        found = _predictions(x, self.anchors, self.values)
        centres, classes = columns(found, 0, 2), columns(found, 5, 0)
        parts = (
            _sigmoid(centres) if self.planar else centres,
            columns(found, 2, 4),
            _sigmoid(columns(found, 4, 5)),
            apply(ops.Softmax(3), classes) if self.softmax else classes,
        )
        found = concatenated(parts, 3)
        return apply(ops.ReshapeLike(), apply(ops.Transpose((0, 2, 3, 1)), found) if self.planar else found, x)


class YoloOutput(GraphLayer):
    """Rows of (image, class + 1, score, left, top, right, bottom), by image and then by falling score.

    A box suppresses those of other classes too. With no detection at all, each image has a row of its number and -1s.
    """

    bottoms = (1, None)
    sizes_vary = True
    # For each bottom, each anchor's (width, height) in that bottom's pixels.
    sizes: Tensor

    def set_up(self, settings: Message, sizes: Tensor, threshold: float) -> None:
        require_positive(settings, "num_classes", "nms_threshold")
        self.classes: int = settings.num_classes
        self.suppression = ops.NonMaxSuppression(threshold, settings.nms_threshold)
        add_constants(self, sizes=sizes)

    def chances(self, logits: Value) -> Value:
        raise NotImplementedError

    def forward(self, *bottoms: Value) -> Value:
        tables, all_scores = [], []
        for x, sizes in zip(bottoms, self.sizes, strict=True):
            found = _predictions(x, len(sizes), 5 + self.classes)
            centres = (_sigmoid(columns(found, 0, 2)) + pixel_places(x)) / map_size(x)
            boxes = boxes_around(centres, apply(ops.Function("exp"), columns(found, 2, 4)) * sizes / map_size(x))
            logits = columns(found, 5, 0)
            scores = apply(ops.Reduce("max", (3,)), self.chances(logits)) * _sigmoid(columns(found, 4, 5))
            # In a tie the first class wins.
            labels = apply(ops.ArgMax(3), apply(ops.Reverse(3), logits)) * -1 + self.classes
            tables.append(reshaped(concatenated((boxes, labels), 3), 0, 1, -1, 5))
            all_scores.append(reshaped(scores, 0, 1, -1))
        rows = apply(self.suppression, concatenated(tables, 2), concatenated(all_scores, 2))
        return apply(ops.Take(3, (0, 7, 2, 3, 4, 5, 6), 8), rows)


def _biases(settings: Message, needed: int) -> Tensor:
    """Each anchor's (width, height)."""
    if not 0 < 2 * needed <= len(settings.biases) or not all(0 < size < math.inf for size in settings.biases):
        raise CaffeCompatError(f"biases needs a width and a height above 0 for each of {needed} anchors")
    return torch.tensor(settings.biases[: 2 * needed]).reshape(-1, 2)


@built_in("YoloDetectionOutput")
class YoloDetectionOutput(YoloOutput):
    """YOLOv2's. Every bottom has the same anchors.

    Rows are as in `DetectionOutput`, by falling score, with classes from 1. Each image of a batch has its own rows; the
    fork mixes them.
    """

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.yolo_detection_output_param
        refuse_fields(settings, "coords")
        sizes = _biases(settings, settings.num_box).repeat(len(bottoms), 1, 1)
        self.set_up(settings, sizes, just_below(settings.confidence_threshold))

    def chances(self, logits: Value) -> Value:
        return apply(ops.Softmax(3), logits)


@built_in("Yolov3DetectionOutput")
class Yolov3DetectionOutput(YoloOutput):
    """`mask` says which anchors each bottom has, and `anchors_scale` gives its stride in the picture."""

    def setup(self, *bottoms: Shape) -> None:
        settings, count = self.spec.yolov3_detection_output_param, len(bottoms)
        mask, anchors = [*settings.mask, *settings.masks], settings.num_boxes or settings.num_box
        strides = settings.anchors_scale[:count]
        if not mask or len(mask) != anchors * count or len(strides) != count or 0 in strides:
            raise CaffeCompatError(f"each of the {count} bottoms needs {anchors} values of mask, and an anchors_scale")
        if settings.mask_group_num not in (0, count):
            raise CaffeCompatError(f"mask_group_num must be the number of bottoms, {count}")
        sizes = _biases(settings, max(mask) + 1)[mask].reshape(count, anchors, 2)
        self.set_up(settings, sizes / torch.tensor(strides)[:, None, None], settings.confidence_threshold)

    def chances(self, logits: Value) -> Value:
        return _sigmoid(logits)
