"""Choosing among overlapping boxes."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops.base import TO_THE_END, Array, OnnxValue, OnnxWriter, Op
from caffe_compat.schema.shapes import Shape, show_shape

_LOWEST = float(np.finfo(np.float32).min)
_BOXES_AT_ONCE = 64
_FEW_ROWS = 500


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """From boxes (N, 1 or classes, P, 4) and scores (N, classes, P) to a table of (1, 1, R, 7).

    Its rows are (image, class, score, left, top, right, bottom), by image, then class, then falling score. With no
    detection at all, each image has a row of its number and -1s. Values that follow a box's four are added to its row.
    """

    # Boxes with a higher score are candidates. One that overlaps a better one of its class by more is dropped.
    threshold: float = _LOWEST
    overlap: float = 0.5
    # While the overlap is above 0.5, each box that stays multiplies it by this.
    eta: float = 1.0
    # The most candidates in a class, and the most rows for an image.
    top_k: int | None = None
    keep_top_k: int | None = None
    background: int = -1
    # 1 where a box includes its last row and column of pixels.
    inclusive: int = 0

    precision = "fp32"
    discontinuous = True

    @property
    def sizes_vary(self) -> bool:
        return True

    @property
    def mixes_samples(self) -> bool:
        return True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        boxes, scores = inputs
        if boxes[::2] != scores[::2]:
            raise CaffeCompatError(f"the boxes and the scores do not match: {show_shape(*inputs)}")
        return [(1, 1, 1, 3 + boxes[3])]

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        if self.eta != 1:
            raise CaffeCompatError("eta cannot be exported, as ONNX's NonMaxSuppression has one fixed threshold")
        node, (boxes, scores) = onnx.node, inputs
        images, classes = onnx.sizes(scores, 0, 1), onnx.shape(scores)[1]
        width = onnx.shape(boxes)[3]
        assert classes
        assert width
        ceilings = np.where(np.arange(classes) == self.background, _LOWEST, -_LOWEST)
        count = _at_most(onnx, onnx.sizes(scores, 2, 3), self.top_k)
        best, order = node("TopK", node("Min", scores, ceilings[:, None]), count, outputs=2)
        # From here on, each image and class is a list of its own.
        sets = onnx.shape(boxes)[1]
        order = node("Tile", node("Reshape", order, (0, sets, -1, 1)), (1, 1, 1, width))
        listed = node("Concat", (-1,), count, (width,), axis=0)
        boxes = node("Reshape", node("GatherElements", boxes, order, axis=2), listed)
        limits = ((TO_THE_END,), np.array([min(self.overlap, 1)]), np.array([0.5]))
        near, far = (onnx.slice(boxes, (start,), (start + 2,), [2]) for start in (0, 2))
        # A box that is inside out has no area, but ONNX would turn it round.
        corners = node("Concat", near, node("Max", near, node("Add", far, float(self.inclusive))), axis=2)
        # Ranks stand in for the scores, as OpenCV takes no negative threshold and runtimes break ties differently.
        ranks = onnx.cast(node("Sub", count, node("Range", 0, node("Squeeze", count, (0,)), 1)), np.float32)
        ranked = node("Mul", onnx.cast(node("Greater", best, float(self.threshold)), np.float32), ranks)
        ranked = node("Reshape", ranked, node("Concat", (-1, 1), count, axis=0))
        picks = node("NonMaxSuppression", corners, ranked, *limits)
        places = node("Add", node("Mul", node("Gather", picks, 0, axis=1), count), node("Gather", picks, 2, axis=1))

        def blank(like: OnnxValue) -> OnnxValue:
            return node("Expand", np.array([_LOWEST]), node("Shape", like))

        best = node("Reshape", best, (-1,))
        kept = node("ScatterElements", blank(best), places, node("Gather", best, places))
        if self.keep_top_k:
            kept = node("Reshape", kept, node("Concat", images, (-1,), axis=0))
            most = _at_most(onnx, node("Mul", count, (classes,)), self.keep_top_k)
            values, winners = node("TopK", kept, most, outputs=2)
            kept = node("Reshape", node("ScatterElements", blank(kept), winners, values, axis=1), (-1,))

        def numbers(length: OnnxValue) -> OnnxValue:
            return node("Reshape", node("Range", 0, node("Squeeze", length, (0,)), 1), (-1, 1))

        lists = node("Div", numbers(node("Shape", best)), count)
        labels = (onnx.cast(node(kind, lists, (classes,)), np.float32) for kind in ("Div", "Mod"))
        rows = node("Concat", *labels, node("Reshape", best, (-1, 1)), node("Reshape", boxes, (-1, width)), axis=1)
        first = np.eye(1, 3 + width)
        blanks = node("Add", node("Mul", onnx.cast(numbers(images), np.float32), first), first - 1)
        chosen = onnx.cast(node("Greater", kept, _LOWEST), np.float32)
        nothing = node("Expand", node("Sub", 1.0, onnx.reduce("Max", chosen, (0,))), images)
        wanted = node("Reshape", node("NonZero", node("Concat", chosen, nothing, axis=0)), (-1,))
        return node("Reshape", node("Gather", node("Concat", rows, blanks, axis=0), wanted), (1, 1, -1, 3 + width))

    def compute(self, xp: Any, boxes: Array, scores: Array) -> Array:
        """For NumPy only, as the loop reads values."""
        tables = [self._rows(image, *pair) for image, pair in enumerate(zip(boxes, scores, strict=True))]
        rows = np.concatenate(tables)
        if not len(rows):
            rows = np.column_stack([np.arange(len(scores)), np.full((len(scores), 2 + boxes.shape[3]), -1)])
        return rows.astype(np.float32)[None, None]

    def _rows(self, image: int, boxes: Array, scores: Array) -> Array:
        labels, places = np.nonzero(scores > np.float32(self.threshold))
        values, own = scores[labels, places], boxes[labels % len(boxes), places]
        classes = np.split(np.arange(len(labels)), np.flatnonzero(np.diff(labels)) + 1)
        lists = [_best_first(each, values)[: self.top_k] for each in classes if self.background not in labels[each[:1]]]
        if lists and (self.keep_top_k or np.inf) <= _FEW_ROWS:  # one list can end as soon as it has them
            lists = [_best_first(np.concatenate(lists), values)]
        corners = own[:, :4] + np.array([0, 0, 1, 1], np.float32) * self.inclusive
        kept = np.concatenate([places[:0], *(each[self._survivors(corners[each], labels[each])] for each in lists)])
        kept = _best_first(kept, values)[: self.keep_top_k]
        kept = kept[np.argsort(labels[kept], kind="stable")]
        return np.column_stack([np.full(len(kept), image), labels[kept], values[kept], own[kept]])

    def _survivors(self, boxes: Array, labels: Array) -> list[int]:
        """Greedy suppression of boxes that come by falling score."""
        left, top, right, bottom = boxes.T.copy()
        areas = (right - left).clip(0) * (bottom - top).clip(0)

        def overlaps(rows: Array, columns: Array) -> Array:
            one, other = rows[:, None], columns
            wide = np.maximum(np.minimum(right[one], right[other]) - np.maximum(left[one], left[other]), 0)
            high = np.maximum(np.minimum(bottom[one], bottom[other]) - np.maximum(top[one], top[other]), 0)
            common = wide * high * (labels[one] == labels[other])
            return common / np.maximum(areas[one] + areas[other] - common, 1e-30)

        kept, limits = list[int](), defaultdict[int, Any](lambda: np.float32(self.overlap))
        # The overlaps of a few boxes are found together. One that is already dropped stays dropped.
        for start in range(0, len(boxes), _BOXES_AT_ONCE):
            few = np.arange(start, min(start + _BOXES_AT_ONCE, len(boxes)))
            worst = np.fmax.reduce(overlaps(np.array(kept, int), few), initial=0)
            few, worst = (each[worst <= np.float32(self.overlap)] for each in (few, worst))
            for number, (index, label, row) in enumerate(
                zip(few.tolist(), labels[few].tolist(), overlaps(few, few), strict=True)
            ):
                if worst[number] <= (limit := limits[label]):
                    kept.append(index)
                    np.fmax(worst, row, out=worst)
                    limits[label] = limit * np.float32(self.eta) if limit > 0.5 else limit
                    if len(kept) == self.keep_top_k:
                        return kept
        return kept


def _best_first(indices: Array, scores: Array) -> Array:
    return indices[np.argsort(-scores[indices], kind="stable")]


def _at_most(onnx: OnnxWriter, count: OnnxValue, limit: int | None) -> OnnxValue:
    return count if limit is None else onnx.node("Min", count, (limit,))
