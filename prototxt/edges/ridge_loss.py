"""The loss that teaches `edges` thin lines: pass this file as --plugin."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from caffe_compat import register_layer
from caffe_compat.evaluation.suppression import suppress
from caffe_compat.threads import in_threads

# The deviation of the blur, and what it takes for a blurred thin line to be as strong as a label's.
_SPREAD, _GAIN = 2.0, 2.5
_BESIDE_WEIGHT, _GRID_WEIGHT, _BEAD_WEIGHT = 1.0, 2.0, 2.0
# How much of the pixels around a ridge still belongs to the line.
_LINE = [[0, 0.6, 0], [0.6, 1, 0.6], [0, 0.6, 0]]
_EVERY_SECOND_PIXEL = [1 / 16, -4 / 16, 6 / 16, -4 / 16, 1 / 16]


@register_layer("RidgeLoss")
class RidgeLoss(nn.Module):
    """Cross-entropy of the blurred prediction against a soft map, with a price on ink beside its own ridges.

    A teacher's line lies a pixel or two from where its student would draw it. Asked for that very line, the student
    spreads its own to be safe. Here the blur does the spreading. It also hides a grid and beads, so those have a
    price too.
    """

    default_loss_weight = 1.0

    def __init__(self, ignore_label: int = 255) -> None:
        super().__init__()
        self.ignore_label = ignore_label

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            ink, known = logits.float().sigmoid(), label != self.ignore_label
            soft = (1 - torch.exp(-_GAIN * _blurred(ink, _SPREAD))).clamp(1e-5, 1 - 1e-5)
            fit = functional.binary_cross_entropy(soft, label * known, known.float())

            ridges = np.stack(list(in_threads(suppress, ink.detach().cpu().numpy()[:, 0], torch.get_num_threads()))) > 0
            line = functional.conv2d(ink.new_tensor(ridges[:, None]), ink.new_tensor([[_LINE]]), padding=1).clamp(max=1)
            seen = (ink + 1e-4).sqrt()
            grid = sum(_along(seen, torch.tensor(_EVERY_SECOND_PIXEL), axis).square().mean() for axis in (2, 3))
            return fit + _BESIDE_WEIGHT * (ink * (1 - line)).mean() + _GRID_WEIGHT * grid + _BEAD_WEIGHT * _beads(seen)


def _beads(maps: Tensor) -> Tensor:
    """The Hessian's determinant, which is zero along an even line."""
    maps = _blurred(maps, 1)
    yy, xx = maps.diff(2, 2)[..., 1:-1], maps.diff(2, 3)[:, :, 1:-1]
    xy = functional.avg_pool2d(maps.diff(1, 2).diff(1, 3), 2, 1)
    return (xx * yy - xy.square()).abs().mean()


def _blurred(maps: Tensor, deviation: float) -> Tensor:
    gaussian = torch.softmax(-(torch.arange(-5, 6) / deviation).square() / 2, 0)
    return _along(_along(maps, gaussian, 2), gaussian, 3)


def _along(maps: Tensor, taps: Tensor, axis: int) -> Tensor:
    """Filtered along one axis, with the border repeated. A product is quicker than a convolution of one channel."""
    length, reach = maps.shape[axis], len(taps) // 2
    sources = (torch.arange(length)[:, None] + torch.arange(-reach, reach + 1)).clamp(0, length - 1)
    matrix = torch.zeros(length, length).scatter_add_(1, sources, taps.expand(length, -1)).to(maps.device)
    return matrix @ maps if axis == 2 else maps @ matrix.T
