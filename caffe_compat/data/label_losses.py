"""What the losses behind a data layer make of its labels."""

from collections.abc import Iterable
from typing import NamedTuple

from caffe_compat.layers.base import Layer
from caffe_compat.layers.registry import LAYER_TYPES
from caffe_compat.schema.messages import Message


class LabelLoss(NamedTuple):
    spec: Message
    # Its `ignore_label`.
    ignored: int | None
    # Whether it skips every label but 0 and 1.
    binary: bool


def losses_reading(net: Message, labels: Iterable[str]) -> list[LabelLoss]:
    """The losses of a NetParameter that have one of those blobs as a bottom."""
    losses, labels = [], set(labels)
    for spec in net.layer:
        declared = LAYER_TYPES.get(spec.type, Layer)
        # A user's torch module declares nothing, so Caffe's naming rule stands in.
        is_loss = declared.default_loss_weight or (not declared.built_in and spec.type.endswith("Loss"))
        if is_loss and labels.intersection(spec.bottom):
            ignored = spec.loss_param.ignore_label if spec.loss_param.HasField("ignore_label") else None
            losses.append(LabelLoss(spec, ignored, declared.binary_labels))
    return losses
