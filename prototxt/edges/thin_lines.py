"""The layer that teaches `edges` thin lines: pass this file as --plugin."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from caffe_compat import register_layer

# Sharpening keeps close lines apart, narrowing takes off their flanks, and the contrast clears the haze between them.
_SHARPENING, _NARROWING, _CONTRAST, _BRIGHTNESS = 2.0, 6.5, 1.5, 2.4


@register_layer("ThinLines")
class ThinLines(nn.Module):
    """Makes a map of thin lines from the logits of a soft one. It passes no gradient.

    A teacher's line lies a pixel or two from where its student would draw it. Asked for that very line, the student
    spreads its own to be safe. So the thin label is made from the student's own soft map. Where the teacher's
    `label` is blank throughout, so is this.
    """

    def forward(self, logits: Tensor, label: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            soft = logits.detach().float().sigmoid().clamp(min=1e-5)
            sharp = (soft * (soft / _blurred(soft, 1)) ** _SHARPENING).clamp(1e-7, 0.99)
            narrow = sharp * (sharp / _largest_across(sharp)) ** _NARROWING
            has_lines = ((label > 0) & (label <= 1)).any(dim=(2, 3), keepdim=True)
            return torch.sigmoid(_CONTRAST * narrow.logit(1e-7) + _BRIGHTNESS) * has_lines


def _largest_across(maps: Tensor) -> Tensor:
    """The largest value within one pixel, across the line. The structure tensor gives that direction."""
    dy, dx = torch.gradient(maps, dim=(2, 3))
    angle = torch.atan2(_blurred(2 * dx * dy, 2), _blurred(dx * dx - dy * dy, 2))[:, 0] / 2
    step = torch.stack([2 * angle.cos() / maps.shape[3], 2 * angle.sin() / maps.shape[2]], -1)
    grid = functional.affine_grid(torch.eye(2, 3).to(maps)[None], [1, *maps.shape[1:]], align_corners=False)
    before, after = (
        functional.grid_sample(maps, grid + way * step, padding_mode="border", align_corners=False) for way in (-1, 1)
    )
    return maps.maximum(before).maximum(after)


def _blurred(maps: Tensor, deviation: float) -> Tensor:
    """With the border repeated. Two products are quicker than convolutions of one channel."""
    taps = torch.softmax(-(torch.arange(-5, 6) / deviation).square() / 2, 0)

    def matrix(length: int) -> Tensor:
        sources = (torch.arange(length)[:, None] + torch.arange(-5, 6)).clamp(0, length - 1)
        return torch.zeros(length, length).scatter_add_(1, sources, taps.expand(length, -1)).to(maps.device)

    return matrix(maps.shape[2]) @ maps @ matrix(maps.shape[3]).T
