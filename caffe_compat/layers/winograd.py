"""Wide 3x3 convolutions and their gradients by Winograd's F(4x4, 3x3), which needs a quarter of the multiplications.

A tile's 36 transformed values each meet their own matrix of filters (Lavin and Gray 2016). Direct convolution is at
the processor's limit, so only less arithmetic makes training on a CPU faster.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

TILE = 4
_SPAN = TILE + 2
_PLACES = _SPAN**2
# With the points 0, 1, -1, 1/2, -2 and infinity, which round less than the usual ones. Only the filters' transform
# has entries that bf16 cannot hold.
_TRANSFORMS = {
    "input": [
        [1, -1.5, -2, 1.5, 1, 0],
        [0, -1, 0.5, 2.5, 1, 0],
        [0, 1, -2.5, 0.5, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 0.5, -1, -0.5, 1, 0],
        [0, 1, -1.5, -2, 1.5, 1],
    ],
    "filter": [
        [1, 0, 0],
        [1 / 3, 1 / 3, 1 / 3],
        [-1 / 3, 1 / 3, -1 / 3],
        [-16 / 15, -8 / 15, -4 / 15],
        [1 / 15, -2 / 15, 4 / 15],
        [0, 0, 1],
    ],
    "output": [[1, 1, 1, 1, 1, 0], [0, 1, -1, 0.5, -2, 0], [0, 1, 1, 0.25, 4, 0], [0, 1, -1, 0.125, -8, 1]],
}


@cache
def _transform(name: str, dtype: torch.dtype) -> Tensor:
    """Along both axes at once."""
    along_one = torch.tensor(_TRANSFORMS[name], dtype=torch.float64)
    return torch.kron(along_one, along_one).to(dtype)


def tile_counts(size: torch.Size) -> tuple[int, int]:
    return -(-size[2] // TILE), -(-size[3] // TILE)


def _transformed_tiles(x: Tensor, transform: Tensor, margin: int) -> Tensor:
    """(N, C, H, W) as (tiles, 36, C). Each tile is cut with that `margin` around it."""
    (rows, columns), (_, channels, height, width) = tile_counts(x.shape), x.shape
    pads = (0, 0, margin, columns * TILE - width + margin, margin, rows * TILE - height + margin)
    span = TILE + 2 * margin
    tiles = functional.pad(x.permute(0, 2, 3, 1), pads).unfold(1, span, TILE).unfold(2, span, TILE)
    tiles = tiles.permute(0, 1, 2, 4, 5, 3).reshape(-1, span * span, channels)
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)


def _convolve(tiles: Tensor, filters: Tensor, transform: Tensor, size: torch.Size) -> Tensor:
    """Transformed tiles through (K, C, 3, 3) filters, back to K maps with the batch, height and width of `size`."""
    outputs, channels = filters.shape[:2]
    matrices = (transform @ filters.reshape(-1, 9).T).view(-1, channels, 1, 1)
    # As a grouped 1x1 convolution, the 36 products go to oneDNN, which is twice as fast as MKL on AMD processors.
    as_maps = tiles.view(1, -1, 1, _PLACES * channels).permute(0, 3, 1, 2)
    products = torch.mkldnn_convolution(as_maps, matrices, None, (0, 0), (1, 1), (1, 1), _PLACES)
    products = products.permute(0, 2, 3, 1).reshape(-1, _PLACES, outputs)
    blocks = torch.bmm(_transform("output", tiles.dtype).expand(len(tiles), -1, -1), products)
    rows, columns = tile_counts(size)
    maps = blocks.view(-1, rows, columns, TILE, TILE, outputs).transpose(2, 3)
    maps = maps.reshape(-1, rows * TILE, columns * TILE, outputs)[:, : size[2], : size[3]]
    return maps.permute(0, 3, 1, 2).clone(memory_format=torch.channels_last)


class Winograd(torch.autograd.Function):
    """`conv2d(x, weight, bias, padding=1)` for tensors of one type, float32 or bf16."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        if x.dtype != torch.float32:  # the transforms magnify bf16's rounding, which only gradients can bear
            return torch.conv2d(x, weight, bias, padding=1)
        tiles = _transformed_tiles(x, _transform("input", x.dtype), 1)
        y = _convolve(tiles, weight, _transform("filter", x.dtype), x.shape)
        return y if bias is None else y.add_(bias.view(-1, 1, 1))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The input's gradient is a convolution with the turned filters. The filters' is the adjoint of that."""
        x, weight = context.saved_tensors
        for_input, for_weight, for_bias = context.needs_input_grad
        tiles = _transformed_tiles(gradient, _transform("input", x.dtype), 1)
        turned = _transform("filter", x.dtype).flip(1)
        of_weight = None
        if for_weight:
            inputs = _transformed_tiles(x, _transform("output", x.dtype).T.contiguous(), 0)
            products = torch.bmm(tiles.transpose(0, 1).contiguous().mT, inputs.transpose(0, 1))
            of_weight = (products.view(_PLACES, -1).T @ turned).view(weight.shape)
        of_input = _convolve(tiles, weight.transpose(0, 1), turned, x.shape) if for_input else None
        return of_input, of_weight, gradient.sum((0, 2, 3)) if for_bias else None
