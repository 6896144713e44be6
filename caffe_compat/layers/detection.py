"""SSD's layers: the prior boxes, and the detections that offsets from them give."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer, require_positive
from caffe_compat.layers.boxes import add_constants, clamped, columns, halves, just_below, map_size, moved_boxes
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


def _prior_sizes(settings: Message) -> list[tuple[float, float]]:
    """Each box's (width, height)."""
    smallest, biggest = list(settings.min_size), list(settings.max_size)
    numbers = (*smallest, *biggest, *settings.aspect_ratio, *settings.variance, *settings.width, *settings.height)
    if not (smallest or settings.width) or not all(0 < number < math.inf for number in numbers):
        raise CaffeCompatError("needs a min_size; sizes, aspect ratios and variances must be above 0")
    if len(biggest) not in (0, len(smallest)) or len(settings.variance) not in (0, 1, 4) or len(numbers) > 256:
        raise CaffeCompatError("give a max_size for each min_size or none, one variance or four, and few of each")
    if settings.width or settings.height:
        if len(settings.width) != len(settings.height) or smallest or settings.aspect_ratio:
            raise CaffeCompatError("width and height come in pairs, and replace min_size and aspect_ratio")
        return list(zip(settings.width, settings.height, strict=True))
    ratios = [1.0]
    for ratio in settings.aspect_ratio:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
    sizes: list[tuple[float, float]] = []
    for index, side in enumerate(map(int, smallest)):  # the fork cuts sizes to whole pixels
        sizes += [(length, length) for length in (side, *(math.sqrt(side * int(n)) for n in biggest[index:][:1]))]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def _prior_centres(settings: Message) -> list[tuple[float, float]]:
    """The (x, y) within a pixel at which each size of box stands."""
    denser = settings.denser_prior_boxes or settings.additional_y_offset
    if not (settings.offset_w or settings.offset_h):
        return [(settings.offset, y) for y in (settings.offset, *[1.0] * denser)]
    if not len(settings.offset_w) == len(settings.offset_h) <= 256 or settings.HasField("offset") or denser:
        raise CaffeCompatError("offset_w and offset_h come in pairs, and replace the other offsets")
    return list(zip(settings.offset_w, settings.offset_h, strict=True))


@built_in("PriorBox")
class PriorBox(GraphLayer):
    """Boxes around each pixel of the first bottom, as shares of the second, the picture. Channel 1 has variances.

    It also has OpenCV's `width`, `height`, `offset_w`, `offset_h` and `additional_y_offset`, and TextBoxes++'s
    `denser_prior_boxes`. Its `clip` is false by default, as in SSD's fork; in OpenCV it is true.
    """

    bottoms = (2, 2)
    corners: Tensor
    offsets: Tensor
    variances: Tensor
    sides: Tensor

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.prior_box_param
        half, centres = torch.tensor(_prior_sizes(settings), dtype=torch.float32) / 2, _prior_centres(settings)
        add_constants(
            self,
            corners=torch.cat((-half, half), 1).repeat_interleave(len(centres), 0),
            offsets=torch.tensor(centres).repeat(len(half), 2),
            variances=torch.tensor((list(settings.variance or [0.1]) * 4)[:4]),
            # Which of a box's four numbers go across, and which go down.
            sides=torch.eye(2).repeat(1, 2),
        )
        self.picture, self.steps = _pair(settings, "img_size", "img"), _pair(settings, "step", "step")
        self.clip = settings.clip

    def forward(self, features: Value, picture: Value) -> Value:
        require_pictures(features.shape, picture.shape)
        edges = []
        for index, (axis, shape) in enumerate(((3, (-1, 1, 1)), (2, (-1, 1, 1, 1)))):
            pixels = self.picture[index] or apply(ops.Length(axis), picture)
            places = reshaped(apply(ops.Range(axis), features), *shape) + self.offsets
            step = self.steps[index]
            centres = places * step if step else places * pixels / apply(ops.Length(axis), features)
            edges.append((centres + self.corners) / pixels * self.sides[index])
        boxes = apply(ops.Clip(0, 1), edges[0] + edges[1]) if self.clip else edges[0] + edges[1]
        return apply(ops.Concat(1), *(reshaped(each, 1, 1, -1) for each in (boxes, boxes * 0 + self.variances)))


@built_in("DetectionOutput")
class DetectionOutput(GraphLayer):
    """Rows of (image, class, score, left, top, right, bottom), by image, then class, then falling score.

    How many there are depends on the values. With no detection at all, each image has a row of its number and -1s. A
    fourth bottom is the picture, or else RefineDet's objectness; a fifth has RefineDet's offsets for the priors.

    It saves and shows nothing, and does not export with `eta`. It also has OpenCV's `clip` and `normalized_bbox`,
    TextBoxes++'s `use_polygon`, and RefineDet's `objectness_score`.
    """

    bottoms = (3, 5)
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
            threshold,
            overlap,
            nms.eta,
            top_k,
            keep_top_k,
            settings.background_label_id,
            int(not settings.normalized_bbox),
        )
        self.classes: int = settings.num_classes
        self.box_sets = 1 if settings.share_location else self.classes
        self.code, self.scaled = enum_name(settings, "code_type"), not settings.variance_encoded_in_target
        self.box_width, self.clip = 12 if settings.use_polygon else 4, settings.clip
        self.refines = len(bottoms) == 5 or (len(bottoms) == 4 and len(bottoms[3]) != 4)
        self.least_objectness: float = settings.objectness_score
        if settings.HasField("use_polygon") and not (
            settings.use_polygon and self.scaled and self.code == "CENTER_SIZE"
        ):
            raise CaffeCompatError("use_polygon must be true, with CENTER_SIZE and the priors' variances")

    def forward(self, offsets: Value, scores: Value, priors: Value, *others: Value) -> Value:
        rows = priors.shape[1] if priors.ndim >= 3 else 0
        count = priors.shape[2] // 4 if 1 + self.scaled <= rows <= 2 else 0
        checked = (offsets, scores, *(others if self.refines else ()))
        widths = (self.box_width * self.box_sets, self.classes, 2, 4)[: len(checked)]
        wanted = [((*offsets.shape, 0)[0], count * each) for each in widths]
        if not count or [(*blob.shape[:1], math.prod(blob.shape[1:])) for blob in checked] != wanted:
            raise CaffeCompatError(
                f"{count} priors and num_classes {self.classes} need offsets and scores of "
                f"{show_shape(*wanted)}, not {show_shape(*(blob.shape for blob in checked))}"
            )
        offsets = apply(ops.Transpose((0, 2, 1, 3)), reshaped(offsets, 0, -1, self.box_sets, self.box_width))
        scores = apply(ops.Transpose((0, 2, 1)), reshaped(scores, 0, -1, self.classes))
        priors = reshaped(apply(ops.Slice(0, 0, 1), priors), 1, rows, -1, 4)
        corners = apply(ops.Slice(1, 0, 1), priors)
        variances = apply(ops.Slice(1, 1, 2), priors) if self.scaled else None
        if self.refines:
            objectness = reshaped(columns(reshaped(others[0], 0, -1, 2), 1, 2), 0, 1, -1)
            scores = scores * apply(ops.Step(just_below(self.least_objectness)), objectness)
            for first_offsets in others[1:]:
                corners = self._decoded(reshaped(first_offsets, 0, 1, -1, 4), corners, variances)
        boxes = self._decoded(columns(offsets, 0, 4) if self.box_width > 4 else offsets, corners, variances)
        if self.clip:
            boxes = self._clipped(boxes, others)
        if self.box_width > 4:
            boxes = apply(ops.Concat(3), boxes, _quadrilaterals(columns(offsets, 4, 12), corners, variances))
        return apply(self.suppression, boxes, scores)

    def _decoded(self, offsets: Value, priors: Value, variances: Value | None) -> Value:
        offsets = offsets if variances is None else offsets * variances
        if self.code == "CORNER":
            return priors + offsets
        near, far = halves(priors)
        far = far + 1 if self.suppression.inclusive else far
        size = far - near
        if self.code == "CORNER_SIZE":
            return priors + offsets * apply(ops.Tile(3, 2), size)
        return moved_boxes((near + far) * 0.5, size, offsets)

    def _clipped(self, boxes: Value, others: Sequence[Value]) -> Value:
        if not self.suppression.inclusive:
            return apply(ops.Clip(0, 1), boxes)
        if not others or self.refines:
            raise CaffeCompatError("clip with normalized_bbox: false needs the picture as the fourth bottom")
        require_pictures(others[0].shape)
        return clamped(boxes, apply(ops.Tile(0, 2), map_size(others[0])) - 1)


def _quadrilaterals(offsets: Value, priors: Value, variances: Value) -> Value:
    """TextBoxes++'s four corners, clockwise from the top left. Each is an offset from the prior's own."""
    near, far = halves(priors)
    units = apply(ops.Tile(3, 4), (far - near) * columns(variances, 0, 2))
    return apply(ops.Take(3, (0, 1, 2, 1, 2, 3, 0, 3), 4), priors) + offsets * units
