"""Losses for maps in which few pixels are positive."""

from torch import Tensor
from torch.nn import functional

from caffe_compat.layers.base import Layer, Shape, require_same_shapes
from caffe_compat.layers.registry import register_layer


@register_layer("WeightedSigmoidCrossEntropyLoss")
class WeightedSigmoidCrossEntropyLoss(Layer):
    """HED's loss (Xie and Tu 2015) of logits against labels of the same shape.

    In each image, the pixels labelled 1 are weighted by the share of those labelled 0, and the other way round. Any
    other label, and `ignore_label`, takes no part. Pixels are summed and images averaged.
    """

    bottoms = (2, 2)
    default_loss_weight = 1.0

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.loss_param
        self.ignored: int | None = settings.ignore_label if settings.HasField("ignore_label") else None

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        require_same_shapes(logits, labels)
        logits, labels = logits.flatten(1).float(), labels.flatten(1)
        positive, negative = ((labels == label) & (label != self.ignored) for label in (1, 0))
        positives, negatives = positive.sum(1, keepdim=True), negative.sum(1, keepdim=True)
        weights = (positive * negatives + negative * positives) / (positives + negatives).clamp(min=1)
        total = functional.binary_cross_entropy_with_logits(logits, positive.float(), weights, reduction="sum")
        return total / logits.shape[0]
