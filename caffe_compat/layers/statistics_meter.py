"""Measuring a normalisation layer's statistics over many batches."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class StatisticsMeter:
    """Averages the means and the variances of each channel over the batches that it is shown."""

    # The layer's blobs for inference, from a mean and a variance.
    to_blobs: Callable[[Tensor, Tensor], list[Tensor]]
    unbiased: bool = False
    # Whether the statistics are folded into learned blobs, which then serve for inference only.
    folds: bool = False
    seen: list[Tensor] = field(default_factory=list)

    def note(self, layer: object, bottoms: tuple[Tensor, ...]) -> None:
        """A forward pre-hook."""
        x = bottoms[0].float() if bottoms[0].ndim > 1 else bottoms[0].float()[:, None]
        correction = int(self.unbiased and x.numel() > x.shape[1])
        self.seen.append(torch.stack(torch.var_mean(x, [0, *range(2, x.ndim)], correction=correction)))

    def blobs(self) -> list[Tensor]:
        variance, mean = torch.stack(self.seen).mean(0)
        return self.to_blobs(mean, variance)
