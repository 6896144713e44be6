"""SSD's layers: the prior boxes, and the detections that offsets from them give."""

import math

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer, require_positive
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.shaping import reshaped
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.messages import Message, enum_name
from caffe_compat.schema.shapes import Shape, require_pictures, show_shape


def _pair(settings: Message, both: str, prefix: str) -> tuple[float, float]:
    """(width, height) from either spelling; zeros where the prototxt gives neither."""
    names = (f"{prefix}_w", f"{prefix}_h")
    if not any(map(settings.HasField, names)):
        return (getattr(settings, both),) * 2
    if settings.HasField(both):
        raise CaffeCompatError(f"give {both}, or {names[1]} and {names[0]}, not both")
    require_positive(settings, *names)
    return getattr(settings, names[0]), getattr(settings, names[1])


@built_in("PriorBox")
class PriorBox(GraphLayer):
    """Boxes around each pixel of the first bottom, as shares of the second, the picture. Channel 1 has variances."""

    bottoms = (2, 2)
    corners: Tensor
    variances: Tensor
    sides: Tensor

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.prior_box_param
        smallest, biggest = list(settings.min_size), list(settings.max_size)
        numbers = (*smallest, *biggest, *settings.aspect_ratio, *settings.variance)
        if not smallest or not all(0 < number < math.inf for number in numbers):
            raise CaffeCompatError("needs a min_size; sizes, aspect ratios and variances must be above 0")
        if len(biggest) not in (0, len(smallest)) or len(settings.variance) not in (0, 1, 4) or len(numbers) > 256:
            raise CaffeCompatError("give a max_size for each min_size or none, one variance or four, and few of each")
        ratios = [1.0]
        for ratio in settings.aspect_ratio:
            if all(abs(ratio - known) >= 1e-6 for known in ratios):
                ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
        sizes: list[tuple[float, float]] = []
        for index, side in enumerate(map(int, smallest)):  # the fork cuts sizes to whole pixels
            sizes += [(length, length) for length in (side, *(math.sqrt(side * int(n)) for n in biggest[index:][:1]))]
            sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
        halves = torch.tensor(sizes, dtype=torch.float32) / 2
        self.register_buffer("corners", torch.cat((-halves, halves), 1), persistent=False)
        self.register_buffer("variances", torch.tensor((list(settings.variance or [0.1]) * 4)[:4]), persistent=False)
        # Which of a box's four numbers go across, and which go down.
        self.register_buffer("sides", torch.eye(2).repeat(1, 2), persistent=False)
        self.picture, self.steps = _pair(settings, "img_size", "img"), _pair(settings, "step", "step")
        self.offset, self.clip = settings.offset, settings.clip

    def forward(self, features: Value, picture: Value) -> Value:
        require_pictures(features.shape, picture.shape)
        edges = []
        for index, (axis, shape) in enumerate(((3, (-1, 1, 1)), (2, (-1, 1, 1, 1)))):
            pixels = self.picture[index] or apply(ops.Length(axis), picture)
            places = apply(ops.Range(axis), features) + self.offset
            step = self.steps[index]
            centres = places * step if step else places * pixels / apply(ops.Length(axis), features)
            edges.append((reshaped(centres, *shape) + self.corners) / pixels * self.sides[index])
        boxes = apply(ops.Clip(0, 1), edges[0] + edges[1]) if self.clip else edges[0] + edges[1]
        return apply(ops.Concat(1), *(reshaped(each, 1, 1, -1) for each in (boxes, boxes * 0 + self.variances)))


@built_in("DetectionOutput")
class DetectionOutput(GraphLayer):
    """Rows of (image, class, score, left, top, right, bottom), by image, then class, then falling score.

    How many there are depends on the values. With no detection at all, each image has a row of its number and -1s.
    """

    bottoms = (3, 4)
    sizes_vary = True

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.detection_output_param
        require_positive(settings, "num_classes")
        # Early versions had these two outside nms_param.
        nms = settings.nms_param
        overlap = (settings if settings.HasField("nms_threshold") else nms).nms_threshold
        top_k = settings.top_k if settings.HasField("top_k") else nms.top_k if nms.HasField("top_k") else -1
        limits = (top_k, settings.keep_top_k)
        if not (overlap >= 0 and 0 < nms.eta <= 1) or 0 in limits:
            raise CaffeCompatError("nms_threshold must be from 0 up, eta from above 0 to 1, and the top_ks not 0")
        lowest = torch.finfo(torch.float32).min
        threshold = settings.confidence_threshold if settings.HasField("confidence_threshold") else lowest
        top_k, keep_top_k = (None if limit < 0 else limit for limit in limits)
        self.suppression = ops.NonMaxSuppression(
            threshold, overlap, nms.eta, top_k, keep_top_k, settings.background_label_id
        )
        self.classes: int = settings.num_classes
        self.box_sets = 1 if settings.share_location else self.classes
        self.code, self.scaled = enum_name(settings, "code_type"), not settings.variance_encoded_in_target

    def forward(self, offsets: Value, scores: Value, priors: Value, *picture: Value) -> Value:
        count = priors.shape[2] // 4 if priors.ndim >= 3 and priors.shape[1] == 2 else 0
        wanted = [((*offsets.shape, 0)[0], count * each) for each in (4 * self.box_sets, self.classes)]
        if not count or [(*blob.shape[:1], math.prod(blob.shape[1:])) for blob in (offsets, scores)] != wanted:
            raise CaffeCompatError(
                f"{count} priors and num_classes {self.classes} need offsets and scores of "
                f"{show_shape(*wanted)}, not {show_shape(offsets.shape, scores.shape)}"
            )
        offsets = apply(ops.Transpose((0, 2, 1, 3)), reshaped(offsets, 0, -1, self.box_sets, 4))
        scores = apply(ops.Transpose((0, 2, 1)), reshaped(scores, 0, -1, self.classes))
        priors = reshaped(apply(ops.Slice(0, 0, 1), priors), 1, 2, -1, 4)
        corners, variances = (apply(ops.Slice(1, row, row + 1), priors) for row in (0, 1))
        return apply(self.suppression, self._decoded(offsets * variances if self.scaled else offsets, corners), scores)

    def _decoded(self, offsets: Value, priors: Value) -> Value:
        if self.code == "CORNER":
            return priors + offsets
        (near, far), (first, second) = _halves(priors), _halves(offsets)
        size = far - near
        if self.code == "CORNER_SIZE":
            return apply(ops.Concat(3), near + first * size, far + second * size)
        centre, half = (near + far) * 0.5 + first * size, apply(ops.Function("exp"), second) * size * 0.5
        return apply(ops.Concat(3), centre - half, centre + half)


def _halves(boxes: Value) -> tuple[Value, Value]:
    return apply(ops.Slice(3, 0, 2), boxes), apply(ops.Slice(3, 2, 4), boxes)
