"""Quicker ways to train on a CPU, for the shapes of convolution at which torch's own are slow."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.layers.convolution import Convolution, Deconvolution
from caffe_compat.net import Net
from caffe_compat.training.winograd import TILE, Winograd, tile_counts

Pair = tuple[int, int]

# Below these, Winograd's transforms cost more than they save: those of the maps, and those of the filters.
_WINOGRAD_CHANNELS = 128
_WINOGRAD_TILES = 128
_PICTURE_CHANNELS = 4


def speed_up_convolutions(net: Net) -> None:
    for layer in net.layers if torch.backends.mkldnn.is_available() else ():
        if type(layer) is Convolution:
            layer.by_rank = (layer.by_rank[0], conv2d, layer.by_rank[2])
        elif type(layer) is Deconvolution and layer.groups > 1:
            layer.by_rank = (layer.by_rank[0], grouped_deconv2d, layer.by_rank[2])  # type: ignore[assignment]


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Tensor:
    training = weight.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_exporting()
    plain = (stride, dilation, groups) == ((1, 1), (1, 1), 1) and x.dtype in (torch.float32, torch.bfloat16)
    if training and plain and x.is_cpu and x.shape[1] == weight.shape[1]:
        outputs, channels, *kernel = weight.shape
        if kernel == [3, 3] and padding == (1, 1) and min(outputs, channels) >= _WINOGRAD_CHANNELS and _fills_tiles(x):
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
            blobs = (None if blob is None else blob.to(dtype) for blob in (x, weight, bias))
            y: Tensor = Winograd.apply(*blobs)  # type: ignore[no-untyped-call]
            return y
        from_picture = kernel == [3, 3] and channels <= _PICTURE_CHANNELS and not x.requires_grad
        if from_picture or (kernel == [1, 1] and outputs == 1):
            return _as_product(x, weight, bias, padding)
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if groups > 1 and weight.shape[1] == 1 and (weight.shape[2:], stride) != ((3, 3), (1, 1)):
        return _in_float32(functional.conv2d, x, weight, bias, settings)
    return functional.conv2d(x, weight, bias, stride, padding, dilation, groups)


def grouped_deconv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, **settings: Any) -> Tensor:
    return _in_float32(functional.conv_transpose2d, x, weight, bias, settings)


def _in_float32(
    convolve: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, settings: Mapping[str, Any]
) -> Tensor:
    """Most depthwise gradients are several times slower in bf16."""
    if not (x.is_cpu and torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()):
        return convolve(x, weight, bias, **settings)
    with torch.autocast("cpu", enabled=False):
        y = convolve(x.to(torch.float32, memory_format=torch.channels_last), weight, bias, **settings)
    return y.to(torch.get_autocast_dtype("cpu"))


def _fills_tiles(x: Tensor) -> bool:
    tiles = len(x) * math.prod(tile_counts(x.shape))
    return tiles >= _WINOGRAD_TILES and x[:, 0].numel() >= 0.7 * tiles * TILE**2


def _as_product(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Pair) -> Tensor:
    """With very few channels on one side, a plain matrix product has the quicker gradients."""
    pixels = x.permute(0, 2, 3, 1)
    if any(padding):
        pixels = functional.pad(pixels, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    if weight.shape[2:] != (1, 1):
        pixels = pixels.unfold(1, weight.shape[2], 1).unfold(2, weight.shape[3], 1).permute(0, 1, 2, 4, 5, 3).flatten(3)
    return functional.linear(pixels, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)
