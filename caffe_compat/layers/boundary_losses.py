"""Losses for maps in which few pixels are positive."""

from torch import Tensor

from caffe_compat.layers.losses import COMMON_OPTIONS, Loss, cross_entropy_with_logits
from caffe_compat.layers.registry import built_in


@built_in("WeightedSigmoidCrossEntropyLoss")
class WeightedSigmoidCrossEntropyLoss(Loss):
    """HED's loss (Xie and Tu 2015) of logits against labels of the same shape.

    In each image, the pixels labelled 1 are weighted by the share of those labelled 0, and the other way round, times
    `negative_weight` (1.1 in RCF). Any other label, and `ignore_label`, takes no part. By default pixels are summed and
    images averaged.
    """

    binary_labels = True
    default_normalization = "BATCH_SIZE"
    options = (*COMMON_OPTIONS, "negative_weight")

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, labels = (blob.reshape(blob.shape[0], -1) for blob in self.paired(logits, labels.detach()))
        positive, negative = ((labels == label).float() * float(label != self.ignored) for label in (1, 0))
        positives, negatives = positive.sum(1, keepdim=True), negative.sum(1, keepdim=True)
        counted = (positives + negatives).clamp(min=1)
        emphasis = self.spec.loss_param.negative_weight
        weights = positive * (negatives / counted) + negative * (emphasis * positives / counted)
        total = cross_entropy_with_logits(logits, positive, weights)
        return self.normalized(total, logits.shape[0], logits.numel(), positives + negatives)


@built_in("SoftJaccardLoss")
class SoftJaccardLoss(Loss):
    """One less the intersection over union of sigmoid(logits) and labels, averaged over the images.

    A small object thus counts as much as a large one. An image with an empty label takes no part.
    """

    options = ("ignore_label",)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, labels = (blob.reshape(blob.shape[0], -1) for blob in self.paired(logits, labels.detach()))
        known = 1 if self.ignored is None else labels != self.ignored
        found, labels = logits.sigmoid() * known, labels * known
        shared, sizes = (found * labels).sum(1), labels.sum(1)
        overlaps = shared / (found.sum(1) + sizes - shared).clamp(min=1e-6)
        return ((1 - overlaps) * (sizes > 0)).sum() / (sizes > 0).sum().clamp(min=1)
