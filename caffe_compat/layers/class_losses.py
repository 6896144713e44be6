"""Losses and accuracy for labels that name a class."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, require_positive
from caffe_compat.layers.fillers import read_blob
from caffe_compat.layers.index_guard import guarded_indices
from caffe_compat.layers.losses import COMMON_OPTIONS, Loss
from caffe_compat.layers.registry import built_in
from caffe_compat.schema.messages import enum_name
from caffe_compat.schema.shapes import Shape, canonical_axis, show_shape

# Caffe floors a probability before it takes the logarithm: at FLT_MIN in SoftmaxWithLoss, and at this elsewhere.
LEAST_PROBABILITY = 1e-20
MOST_SURPRISE = -math.log(torch.finfo(torch.float32).tiny)


def require_labels(scores: Sequence[int], labels: Sequence[int], axis: int) -> None:
    wanted = (*scores[:axis], *scores[axis + 1 :])
    if math.prod(labels) != math.prod(wanted):
        raise CaffeCompatError(
            f"scores of {show_shape(scores)} with classes on axis {axis} need {show_shape(wanted)} labels, "
            f"not {show_shape(labels)}"
        )


def flat_labels(scores: Tensor, labels: Tensor, axis: int, ignored: int | None) -> tuple[Tensor, Tensor | None]:
    """The labels with 0 in place of those ignored, and which ones are not."""
    require_labels(scores.shape, labels.shape, axis)
    labels = guarded_indices(labels, scores.shape[axis], "label", ignored).flatten()
    valid = None if ignored is None else labels != ignored
    return labels if valid is None else labels * valid, valid


def score_rows(scores: Tensor, axis: int) -> Tensor:
    return scores.movedim(axis, -1).reshape(-1, scores.shape[axis]).float()


def _floored(values: Tensor, least: float) -> Tensor:
    """The floor changes the value and not the gradient, so a hopeless prediction still learns."""
    return values.detach().clamp(min=least) + (values - values.detach())


class ClassLoss(Loss):
    """A second top, where allowed, holds the probabilities."""

    axis = 1

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_labels(bottoms[0], bottoms[1], self.axis)
        return [(), bottoms[0]][: len(self.spec.top)]

    def results(self, terms: Tensor, valid: Tensor | None, scores: Tensor) -> tuple[Tensor, ...]:
        total = (terms if valid is None else terms * valid).sum()
        loss = self.normalized(total, math.prod(scores.shape[: self.axis]), terms.numel(), valid)
        return (loss,) if len(self.spec.top) == 1 else (loss, scores.detach().softmax(self.axis))


@built_in("SoftmaxWithLoss")
class SoftmaxWithLoss(ClassLoss):
    """The SegNet fork's `class_weighting` counts only with `weight_by_label_freqs`, and not in the divisor.

    A label outside the classes is an error.
    """

    tops = (1, 2)
    options = (*COMMON_OPTIONS, "weight_by_label_freqs", "class_weighting")
    class_weights: Tensor | None

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        settings = self.spec.loss_param
        self.axis = canonical_axis(self.spec.softmax_param.axis, len(bottoms[0]))
        weights = torch.tensor(settings.class_weighting) if settings.weight_by_label_freqs else None
        self.register_buffer("class_weights", weights, persistent=False)

    def known_labels(self, *bottoms: Shape) -> tuple[int, int | None]:
        return bottoms[0][self.axis], self.ignored

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        classes = bottoms[0][self.axis]
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise CaffeCompatError(f"class_weighting has {len(self.class_weights)} values for {classes} classes")
        return super().top_shapes(*bottoms)

    def forward(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        labels, valid = flat_labels(scores, labels, self.axis, self.ignored)
        # With few classes, a softmax across whole planes is many times faster than one along short rows.
        planes = scores.float().contiguous().reshape(math.prod(scores.shape[: self.axis]), scores.shape[self.axis], -1)
        picked = planes.log_softmax(1).gather(1, labels.reshape(planes.shape[0], 1, -1))
        terms = -_floored(picked.flatten(), -MOST_SURPRISE)
        return self.results(terms if self.class_weights is None else terms * self.class_weights[labels], valid, scores)


@built_in("InfogainLoss")
class InfogainLoss(ClassLoss):
    """Weights the log-probabilities by the label's row of a matrix: the third bottom, or a binaryproto `source`."""

    bottoms = (2, 3)
    tops = (1, 2)
    matrix: Tensor | None

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        settings = self.spec.infogain_loss_param
        self.axis = canonical_axis(settings.axis, len(bottoms[0]))
        if len(bottoms) == 2 and not settings.source:
            raise CaffeCompatError("needs its matrix as a third bottom, or as the file `source`")
        matrix = read_blob(settings.source).flatten() if len(bottoms) == 2 else None
        self.register_buffer("matrix", matrix, persistent=False)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        count, classes = math.prod(bottoms[2]) if self.matrix is None else len(self.matrix), bottoms[0][self.axis]
        if count != classes**2:
            raise CaffeCompatError(f"the matrix has {count} values, but {classes} classes need {classes**2}")
        return super().top_shapes(*bottoms)

    def logarithms(self, rows: Tensor) -> Tensor:
        return _floored(rows.log_softmax(1), math.log(LEAST_PROBABILITY))

    def forward(self, scores: Tensor, labels: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        labels, valid = flat_labels(scores, labels, self.axis, self.ignored)
        rows = score_rows(scores, self.axis)
        matrix = (given[0] if self.matrix is None else self.matrix).detach().reshape(-1, rows.shape[1])
        return self.results(-(matrix[labels] * self.logarithms(rows)).sum(1), valid, scores)


@built_in("LegacyInfogainLoss")
class LegacyInfogainLoss(InfogainLoss):
    """Before 2017, as in the HED and SegNet forks, it took probabilities and not logits."""

    tops = (1, 1)

    def logarithms(self, rows: Tensor) -> Tensor:
        return _floored(rows, LEAST_PROBABILITY).log()


class ItemLoss(ClassLoss):
    """One label for each item, whose other axes are all classes."""

    options = ()

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return super().top_shapes((bottoms[0][0], math.prod(bottoms[0][1:])), bottoms[1])

    def rows(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        rows = scores.reshape(scores.shape[0], -1).float()
        return rows, flat_labels(rows, labels, 1, None)[0]


@built_in("MultinomialLogisticLoss")
class MultinomialLogisticLoss(ItemLoss):
    """It has no `loss_param` options, so setting one is an error."""

    def forward(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        rows, labels = self.rows(probabilities, labels)
        return -_floored(rows.gather(1, labels[:, None]), LEAST_PROBABILITY).log().mean()


@built_in("HingeLoss")
class HingeLoss(ItemLoss):
    """It has no `loss_param` options, so setting one is an error."""

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        rows, labels = self.rows(scores, labels)
        is_label = torch.arange(rows.shape[1], device=rows.device) == labels[:, None]
        margins = functional.relu(1 + torch.where(is_label, -rows, rows))
        squared = enum_name(self.spec.hinge_loss_param, "norm") == "L2"
        return (margins.square() if squared else margins).sum() / rows.shape[0]


@built_in("Accuracy")
class Accuracy(Layer):
    """The share of labels among the `top_k` scores, where a tie counts against. A second top has it for each class.

    As in Caffe 1.0, a label that is no class and is not ignored counts as wrong. SegNet's void pixels are such labels.
    """

    bottoms = (2, 2)
    tops = (1, 2)
    share_of_absent_class = 0.0

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.accuracy_param
        require_positive(settings, "top_k")
        self.axis, self.count = canonical_axis(settings.axis, len(bottoms[0])), settings.top_k
        self.ignored: int | None = settings.ignore_label if settings.HasField("ignore_label") else None

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if self.count > bottoms[0][self.axis]:
            raise CaffeCompatError(f"top_k is {self.count}, but there are only {bottoms[0][self.axis]} classes")
        require_labels(bottoms[0], bottoms[1], self.axis)
        return [(), (bottoms[0][self.axis],)][: len(self.spec.top)]

    def wins_tie(self, classes: Tensor, labels: Tensor) -> Tensor:
        return classes != labels

    def forward(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        require_labels(scores.shape, labels.shape, self.axis)
        rows, labels = score_rows(scores.detach(), self.axis), labels.detach().long().reshape(-1, 1)
        classes, known = torch.arange(rows.shape[1], device=rows.device), (labels >= 0) & (labels < rows.shape[1])
        own = rows.gather(1, labels * known)
        # Written so that a NaN score is never right.
        behind = (rows < own) | ((rows == own) & ~self.wins_tie(classes, labels))
        right = known & (behind.sum(1, keepdim=True) > rows.shape[1] - self.count)
        counted = torch.ones_like(right) if self.ignored is None else labels != self.ignored
        overall = (right & counted).sum() / counted.sum().clamp(min=1)
        if len(self.spec.top) == 1:
            return (overall,)
        members = counted & (classes == labels)
        sizes = members.sum(0)
        return overall, torch.where(sizes > 0, (right & members).sum(0) / sizes, self.share_of_absent_class)


@built_in("LegacyAccuracy")
class LegacyAccuracy(Accuracy):
    """Up to Caffe 1.0, and so in the HED and SegNet forks, a tie goes to the later class."""

    def wins_tie(self, classes: Tensor, labels: Tensor) -> Tensor:
        return classes > labels


@built_in("SegNetAccuracy")
class SegNetAccuracy(LegacyAccuracy):
    """The SegNet fork gives the second top four axes, and counts a class that does not occur as right."""

    share_of_absent_class = 1.0

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        overall, *per_class = super().top_shapes(*bottoms)
        return [overall, *((*shape, 1, 1, 1) for shape in per_class)]

    def forward(self, scores: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        overall, *per_class = super().forward(scores, labels)
        return overall, *(shares.reshape(-1, 1, 1, 1) for shares in per_class)
