"""The loss that teaches `edges` thin lines: pass this file as --plugin."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from caffe_compat import register_layer
from caffe_compat.evaluation.suppression import suppress
from caffe_compat.threads import in_threads


@register_layer("RidgeLoss")
class RidgeLoss(nn.Module):
    """Cross-entropy against a soft map that is kept only along the ridges where it and the prediction agree best.

    A line that a teacher draws is a pixel or two from where its student would draw it. Asked for that very line, the
    student spreads its own to be safe. Here its own ridge is right, as strong as the map is there, and the pixels
    beside it must be dark.
    """

    default_loss_weight = 1.0

    def __init__(self, own_share: float = 0.8, ignore_label: int = 255) -> None:
        super().__init__()
        self.own_share, self.ignore_label = own_share, ignore_label

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        logits, known = logits.float(), label != self.ignore_label
        label = label * known
        guide = torch.lerp(label, logits.detach().sigmoid(), self.own_share).cpu().numpy()
        thinned = np.stack(list(in_threads(suppress, guide[:, 0])))
        ridges = torch.from_numpy(thinned[:, None] > 0).to(label.device)
        return functional.binary_cross_entropy_with_logits(logits, label * ridges, known.float())
