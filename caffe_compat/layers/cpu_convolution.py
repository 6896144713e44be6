"""Quicker ways to train on a CPU, for the shapes of convolution at which torch's own are slow."""

import math
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.graph import ops
from caffe_compat.layers import torch_ops
from caffe_compat.layers.base import Offer
from caffe_compat.layers.torch_ops import Value
from caffe_compat.layers.winograd import TILE, Winograd, tile_counts
from caffe_compat.schema.geometry import POINT, Sizes, Window

# Below these, Winograd's transforms cost more than they save: those of the maps, and those of the filters.
_WINOGRAD_CHANNELS = 128
_WINOGRAD_TILES = 128
_PICTURE_CHANNELS = 4
_SAME_3X3 = Window((3, 3), before=(1, 1), after=(1, 1))


def has_bf16() -> bool:
    """Whether torch has bf16 kernels for this processor. Without them, bf16 is slower than float32."""
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def apply(op: ops.Conv | ops.Deconv, x: Value, offer: Offer | None = None) -> Value:
    """As `torch_ops.apply`."""
    if not (isinstance(x, Tensor) and x.is_cpu and torch.is_grad_enabled()):
        return torch_ops.apply(op, x)
    window, (outputs, channels) = op.window, op.weight.shape[:2]
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    plain = isinstance(op, ops.Conv) and op.groups == 1 and x.dtype in (torch.float32, torch.bfloat16)
    plain = plain and x.ndim == 4 and x.shape[1] == channels
    in_float32 = not autocast and x.dtype == op.weight.dtype == torch.float32
    if plain and in_float32 and offer and (taken := offer(cast(ops.Conv, op), x)) is not None:
        return taken
    if plain and op.weight.requires_grad:
        if window == _SAME_3X3 and min(outputs, channels) >= _WINOGRAD_CHANNELS and _fills_tiles(x):
            wanted = autocast or op.weight.dtype
            kind = wanted if has_bf16() else torch.float32
            blobs = (None if blob is None else blob.to(kind) for blob in (x, op.weight, op.bias))
            with torch.autocast("cpu", enabled=False):
                return Winograd.apply(*blobs).to(wanted)  # type: ignore[no-untyped-call, unused-ignore]
        unpadded = replace(window, before=(0, 0), after=(0, 0))
        from_picture = unpadded == Window((3, 3)) and channels <= _PICTURE_CHANNELS and not x.requires_grad
        if from_picture or (unpadded == POINT and outputs == 1):
            return _as_product(x, op.weight, op.bias, window.before)
    depthwise = isinstance(op, ops.Conv) and op.is_depthwise
    if depthwise and x.ndim == 4 and x.shape[1] == outputs and x.dtype in (torch.float32, torch.bfloat16):
        if (window.kernel, window.stride) != ((3, 3), (1, 1)):
            from caffe_compat.layers.depthwise import Depthwise  # numba is slow to import

            return Depthwise.apply(x.to(autocast or x.dtype), op.weight, op.bias, window)  # type: ignore[no-untyped-call, unused-ignore]
    # The gradients of other layers with so small groups are several times slower in bf16.
    elif autocast and op.groups > 1 and (isinstance(op, ops.Deconv) or channels == 1):
        with torch.autocast("cpu", enabled=False):
            y = torch_ops.apply(op, x.to(torch.float32, memory_format=torch.channels_last))
        return y.to(autocast)
    return torch_ops.apply(op, x)


def _fills_tiles(x: Tensor) -> bool:
    tiles = len(x) * math.prod(tile_counts(x.shape))
    return tiles >= _WINOGRAD_TILES and x[:, 0].numel() >= 0.7 * tiles * TILE**2


def _as_product(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Sizes) -> Tensor:
    """With very few channels on one side, a plain matrix product has the quicker gradients."""
    pixels = x.permute(0, 2, 3, 1)
    if any(padding):
        pixels = functional.pad(pixels, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    if weight.shape[2:] != (1, 1):
        pixels = pixels.unfold(1, weight.shape[2], 1).unfold(2, weight.shape[3], 1).permute(0, 1, 2, 4, 5, 3).flatten(3)
    return functional.linear(pixels, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)
