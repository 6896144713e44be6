"""Region proposals: anchors around each pixel, moved by the network's offsets.

The bottoms are scores, whose second half of channels is for "object"; offsets; and the picture's height,
width and scale.
"""

import math
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer, refuse_fields, require_positive
from caffe_compat.layers.boxes import (
    add_constants,
    by_anchor,
    clamped,
    columns,
    halves,
    moved_boxes,
    pixel_places,
)
from caffe_compat.layers.python import missing_plugin
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.shaping import reshaped
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.geometry import MAX_WINDOW
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.shapes import Shape, require_pictures, show_shape
from caffe_compat.schema.spellings import USERS_MODULES
from caffe_compat.schema.text import parse_text

# Taken off the score of a box that is too small, which puts it below the threshold.
_DROPPED = 1e30
_TEXT_HEIGHTS = (11, 16, 23, 33, 48, 68, 97, 139, 198, 283)

USERS_MODULES.append(lambda settings: not missing_plugin(settings))


def _anchor_sizes(base: int, ratios: Sequence[float], scales: Sequence[float], whole: Callable[[float], int]) -> Tensor:
    """Each anchor's (width, height), by ratio and then by scale."""
    ratios, scales = ratios or (0.5, 1, 2), scales or (8, 16, 32)
    if not all(0 < number < math.inf for number in (*ratios, *scales)) or len(ratios) * len(scales) > 4096:
        raise CaffeCompatError("the ratios and scales must be above 0, and few")
    widths = [(float(whole(base / math.sqrt(ratio))), ratio) for ratio in ratios]
    return torch.tensor([(width * scale, whole(width * ratio) * scale) for width, ratio in widths for scale in scales])


def _python_settings(spec: Message) -> Message:
    """`param_str` is one mapping in YAML. Without its quotes, braces and tags it is protobuf's text."""
    text = re.sub(r"""['"{}]|!![\w/]+""", "", spec.python_param.param_str)
    settings = parse_text(text, pb.ProposalSettings, "param_str")
    require_positive(settings, "feat_stride")
    return settings


class Proposing(GraphLayer):
    bottoms = (3, 3)
    tops = (1, 2)
    # Each anchor's (width, height).
    sizes: Tensor
    stride: int

    def anchored(self, scores: Value, offsets: Value, values: int) -> tuple[Value, Value, Value]:
        """The scores as (1, 1, boxes), the offsets as (1, pixels, anchors, values), and each pixel's corner."""
        require_pictures(scores.shape, offsets.shape)
        count = len(self.sizes)
        wanted = [(1, each * count, *scores.shape[2:]) for each in (2, values)]
        if [tuple(scores.shape), tuple(offsets.shape)] != wanted:
            shown = f"{show_shape(*wanted)}, not {show_shape(scores.shape, offsets.shape)}"
            raise CaffeCompatError(f"one picture and {count} anchors need scores and offsets of {shown}")
        # So that an export does not take the batch to be free.
        scores, offsets = (apply(ops.Reshape((1,), 0, 1), each) for each in (scores, offsets))
        objects = reshaped(by_anchor(apply(ops.Slice(1, count, 0), scores), count, 1), 1, 1, -1)
        return objects, by_anchor(offsets, count, values), pixel_places(scores) * self.stride


def _within(boxes: Value, picture: Value) -> Value:
    """The boxes as (1, 1, boxes, 4), cut to the picture."""
    size = columns(reshaped(picture, -1), 0, 2)
    return clamped(reshaped(boxes, 1, 1, -1, 4), apply(ops.Take(0, (1, 0, 1, 0), 2), size) - 1)


def _regions_and_scores(rows: Value) -> tuple[Value, Value]:
    return apply(ops.Take(1, (0, 3, 4, 5, 6), 7), rows), columns(rows, 2, 3)


@built_in("Proposal")
class Proposal(Proposing):
    """As in OpenCV: `min_size` has no effect, and rows of zeros make the count up to `post_nms_topn`.

    It takes one picture at a time.
    """

    sizes_vary = True
    filling: Tensor

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.proposal_param
        require_positive(settings, "feat_stride", "base_size", "pre_nms_topn", "post_nms_topn", "nms_thresh")
        self.stride, self.centre = settings.feat_stride, settings.base_size / 2
        before, after = settings.pre_nms_topn, settings.post_nms_topn
        if after > MAX_WINDOW:
            raise CaffeCompatError(f"post_nms_topn must be at most {MAX_WINDOW:,}")
        sizes = _anchor_sizes(settings.base_size, settings.ratio, settings.scale, lambda size: math.floor(size + 0.5))
        add_constants(self, sizes=sizes, filling=torch.zeros(after, 7))
        self.suppression = ops.NonMaxSuppression(
            overlap=settings.nms_thresh, top_k=before, keep_top_k=after, inclusive=1
        )

    def forward(self, scores: Value, offsets: Value, picture: Value) -> Sequence[Value]:
        scores, offsets, corners = self.anchored(scores, offsets, 4)
        boxes = _within(moved_boxes(corners + self.centre, self.sizes, offsets), picture)
        rows = apply(ops.Concat(0), reshaped(apply(self.suppression, boxes, scores), -1, 7), self.filling)
        return _regions_and_scores(apply(ops.Slice(0, 0, len(self.filling)), rows))[: len(self.spec.top)]


@built_in("RPNProposal")
class RPNProposal(Proposing):
    """py-faster-rcnn's Python layer, with that project's default limits. If no box is left, one row is (0, -1, ...).

    It runs in place of `rpn.proposal_layer` unless you supply that module, and reads `feat_stride`, `scales` and
    `ratios`. The limits are 6,000 boxes before suppression at 0.7, 300 after it, and 16 pixels a side.
    """

    sizes_vary = True

    def setup(self, *bottoms: Shape) -> None:
        settings = _python_settings(self.spec)
        self.stride = settings.feat_stride
        add_constants(self, sizes=_anchor_sizes(16, settings.ratios, settings.scales, round))
        before, after = (12000, 2000) if self.training else (6000, 300)
        self.suppression = ops.NonMaxSuppression(-_DROPPED / 2, 0.7, top_k=before, keep_top_k=after, inclusive=1)

    def forward(self, scores: Value, offsets: Value, picture: Value) -> Sequence[Value]:
        scores, offsets, corners = self.anchored(scores, offsets, 4)
        boxes = _within(moved_boxes(corners + 8, self.sizes, offsets), picture)
        near, far = halves(boxes)
        shortfall = columns(reshaped(picture, -1), 2, 3) * 16 - (far - near + 1)
        small = apply(ops.Step(0), reshaped(apply(ops.Reduce("max", (3,)), shortfall), 1, 1, -1))
        rows = apply(self.suppression, boxes, scores - small * _DROPPED)
        return _regions_and_scores(reshaped(rows, -1, 7))[: len(self.spec.top)]


@built_in("TextProposal")
class TextProposal(Proposing):
    """CTPN's Python layer. Every anchor gives a box, 16 pixels wide, of which only the top and bottom move.

    It runs in place of `layers.text_proposal_layer` unless you supply that module.
    """

    middles: Tensor

    def setup(self, *bottoms: Shape) -> None:
        settings = _python_settings(self.spec)
        refuse_fields(settings, "scales", "ratios")
        self.stride = settings.feat_stride
        # It halves and rounds towards zero in whole numbers.
        ends = torch.tensor([(int(7.5 - height // 2), int(7.5 + height // 2)) for height in _TEXT_HEIGHTS])
        heights, middles = ends[:, 1:] - ends[:, :1] + 1, ends.sum(1, keepdim=True) / 2
        add_constants(self, sizes=heights, middles=middles)

    def forward(self, scores: Value, offsets: Value, picture: Value) -> Sequence[Value]:
        scores, offsets, corners = self.anchored(scores, offsets, 2)
        half = apply(ops.Function("exp"), columns(offsets, 1, 2)) * self.sizes * 0.5
        middle = columns(offsets, 0, 1) * self.sizes + (columns(corners, 1, 2) + self.middles)
        left = columns(corners, 0, 1) + columns(offsets, 0, 1) * 0
        boxes = _within(apply(ops.Concat(3), left, middle - half, left + 15, middle + half), picture)
        return (reshaped(boxes, -1, 4), reshaped(scores, -1, 1))[: len(self.spec.top)]
