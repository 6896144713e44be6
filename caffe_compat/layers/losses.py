"""What all losses share, and the losses that compare values."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, refuse_fields
from caffe_compat.layers.registry import built_in
from caffe_compat.schema.messages import enum_name
from caffe_compat.schema.shapes import Shape, show_shape

COMMON_OPTIONS = ("ignore_label", "normalization", "normalize")


def require_same_counts(first: Sequence[int], second: Sequence[int]) -> None:
    if first[:1] != second[:1] or math.prod(first) != math.prod(second):
        raise CaffeCompatError(f"the bottoms' sizes differ: {show_shape(first)} and {show_shape(second)}")


class Loss(Layer):
    """Its first top is one number, computed in float32 whatever the bottoms are."""

    bottoms = (2, 2)
    default_loss_weight = 1.0
    default_normalization = "VALID"
    # The fields of `loss_param` that it honours.
    options: ClassVar[tuple[str, ...]] = COMMON_OPTIONS

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.loss_param
        self.ignored: int | None = settings.ignore_label if settings.HasField("ignore_label") else None
        if settings.HasField("normalization"):
            self.normalization = enum_name(settings, "normalization")
        elif settings.HasField("normalize"):
            self.normalization = "VALID" if settings.normalize else "BATCH_SIZE"
        else:
            self.normalization = self.default_normalization
        if not bottoms[0]:
            raise CaffeCompatError("the first bottom needs a batch axis")
        refuse_fields(settings, *set(settings.DESCRIPTOR.fields_by_name).difference(self.options))
        if self.ignored is not None and "ignore_label" not in self.options:
            raise CaffeCompatError("ignore_label is not supported in this layer")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_same_counts(*bottoms[:2])
        return [()]

    def paired(self, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Both as float32 in one shape. Caffe asks only for equal counts."""
        require_same_counts(x.shape, target.shape)
        return x.float(), target.float().reshape(x.shape)

    def normalized(self, total: Tensor, batch: int, count: int, valid: Tensor | None) -> Tensor:
        """`valid` marks which of the `count` labels took part, where not all did."""
        if self.normalization == "VALID" and valid is not None:
            return total / valid.sum().clamp(min=1)
        return total / {"BATCH_SIZE": batch, "NONE": 1}.get(self.normalization, count)


@built_in("EuclideanLoss")
class EuclideanLoss(Loss):
    """It has no `loss_param` options, so setting one is an error."""

    options = ()

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return functional.mse_loss(*self.paired(x, target), reduction="sum") / (2 * x.shape[0])


@built_in("SigmoidCrossEntropyLoss")
class SigmoidCrossEntropyLoss(Loss):
    """Labels may be soft. As in Caffe, they are cut to whole numbers for the comparison with `ignore_label`."""

    default_normalization = "BATCH_SIZE"

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, labels = self.paired(logits, labels.detach())
        valid = None if self.ignored is None else labels.trunc() != self.ignored
        total = cross_entropy_with_logits(logits, labels, None if valid is None else valid.float())
        return self.normalized(total, logits.shape[0], logits.numel(), valid)


def cross_entropy_with_logits(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    if torch.compiler.is_exporting():  # torch's becomes log(sigmoid), which overflows
        terms = functional.softplus(logits) - logits * labels
        return (terms if weights is None else terms * weights).sum()
    return functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")


@built_in("ContrastiveLoss")
class ContrastiveLoss(Loss):
    """Pulls pairs together where the third bottom is 1, and apart up to `margin` where it is 0."""

    bottoms = (3, 3)
    options = ()

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        settings = self.spec.contrastive_loss_param
        self.margin, self.legacy = settings.margin, settings.legacy_version

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        if math.prod(bottoms[2]) != bottoms[0][0]:
            raise CaffeCompatError(f"the third bottom needs one value for each pair, not {show_shape(bottoms[2])}")
        return super().top_shapes(*bottoms)

    def forward(self, a: Tensor, b: Tensor, similar: Tensor) -> Tensor:
        difference = torch.sub(*self.paired(a, b)).reshape(a.shape[0], -1)
        squares = difference.square().sum(1)
        if self.legacy:
            apart = (self.margin - squares).relu()
        else:
            apart = (self.margin - torch.linalg.vector_norm(difference, dim=1)).relu().square()
        return torch.where(similar.flatten().long() != 0, squares, apart).sum() / (2 * a.shape[0])
