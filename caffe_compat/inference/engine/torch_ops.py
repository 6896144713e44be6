"""Each operation of a graph as a function of torch tensors, which are kept channels-last."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.layers.base import as_tuple, channels_last
from caffe_compat.rewrites import ops
from caffe_compat.rewrites.graph import Node

Function = Callable[..., Any]

# A GPU's tensor cores take half-precision channels eight at a time.
_ALIGNMENT = 8


class TorchFunctions:
    """Makes the function for each node, with its weights on one device and in one type."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.has_tensor_cores = device.type == "cuda" and dtype == torch.float16

    def __call__(self, node: Node) -> Function:
        if isinstance(node.op, ops.Opaque):
            return partial(_run_layer, node.op.layer.to(self.device), node.origin)
        function, dtype = self._function(node.op), self.dtype
        # What an opaque layer made is float32, and stays so for the next opaque layer: it may hold indices.
        return function if dtype == torch.float32 else lambda *inputs: function(*[x.to(dtype) for x in inputs])

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        return channels_last(torch.tensor(values).to(self.device, self.dtype))

    def _function(self, op: ops.Op) -> Function:
        match op:
            case ops.Conv():
                return self._convolution(op)
            case ops.Deconv(weight, bias, window, groups):
                settings: dict[str, Any] = {"stride": window.stride, "dilation": window.dilation, "groups": groups}
                return partial(
                    functional.conv_transpose2d, weight=self._tensor(weight), bias=self._tensor(bias), **settings
                )
            case ops.Dense():
                matrix, offsets = self._tensor(op.weight), self._tensor(op.bias)
                return lambda x: functional.linear(x.flatten(1), matrix, offsets)
            case ops.Pool(kind, None):
                return partial(torch.amax if kind == "max" else torch.mean, dim=(2, 3), keepdim=True)
            case ops.Pool(kind, ops.Sliding() as window):
                return partial(_pool, kind, window)
            case ops.Enlarge():
                return partial(_enlarge, op)
            case ops.Shuffle(factor):
                return partial(functional.pixel_shuffle, upscale_factor=factor)
            case ops.Trim((top, left), (bottom, right)):
                return lambda x: x[:, :, top : -bottom or None, left : -right or None]
            case ops.Stretch():
                return partial(_stretch, op)
            case ops.Crop():
                return lambda x, reference: x[op.index(reference.shape)]
            case ops.Channels(start, stop):
                return lambda x: x[:, start:stop]
            case ops.Affine():
                scale, shift = self._tensor(op.scale), self._tensor(op.shift)
                return lambda x: torch.addcmul(ops.per_channel(shift, x.ndim), x, ops.per_channel(scale, x.ndim))
            case ops.Rectify(slopes):
                return partial(functional.prelu, weight=self._tensor(slopes)) if slopes.any() else torch.relu
            case ops.Sigmoid():
                return torch.sigmoid
            case ops.Softmax(axis):
                return partial(torch.softmax, dim=axis)
            case ops.Combine(how):
                pairwise: dict[str, Function] = {"sum": torch.add, "product": torch.mul, "max": torch.maximum}
                return lambda *inputs: reduce(pairwise[how], inputs)
            case ops.Concat(axis):
                return lambda *inputs: torch.cat(inputs, axis)
        raise NotImplementedError(op)

    def _convolution(self, op: ops.Conv) -> Function:
        (outputs, inputs), window = op.weight.shape[:2], op.window
        on_tensor_cores = self.has_tensor_cores and op.groups == 1
        more_outputs, more_inputs = (-count % _ALIGNMENT if on_tensor_cores else 0 for count in (outputs, inputs))
        weight = self._tensor(np.pad(op.weight, ((0, more_outputs), (0, more_inputs), (0, 0), (0, 0))))
        bias = self._tensor(np.pad(op.bias, (0, more_outputs)))
        settings = (window.stride, window.before, window.dilation, op.groups)
        fused = on_tensor_cores and op.rectified and not more_outputs and not torch.version.hip

        def convolve(x: Tensor, addend: Tensor | None = None) -> Tensor:
            if more_inputs:
                x = functional.pad(x.permute(0, 2, 3, 1), (0, more_inputs)).permute(0, 3, 1, 2)
            x = channels_last(x)
            if fused:
                with suppress(RuntimeError):  # cuDNN has no fused kernel for some shapes
                    if addend is None:
                        return torch.cudnn_convolution_relu(x, weight, bias, *settings)
                    return torch.cudnn_convolution_add_relu(x, weight, channels_last(addend), 1, bias, *settings)
            if more_outputs:
                y = functional.conv2d(x, weight, None, *settings)[:, :outputs] + bias[:outputs, None, None]
            else:
                y = functional.conv2d(x, weight, bias, *settings)
            y = y if addend is None else y.add_(addend)
            return y.relu_() if op.rectified else y

        return convolve


def _run_layer(layer: Any, origin: str, *inputs: Tensor) -> tuple[Tensor, ...]:
    with located(origin):
        try:
            # Users' layers may count on the usual memory order.
            return as_tuple(layer(*[x.float().contiguous() for x in inputs]))
        except (RuntimeError, IndexError) as error:
            raise CaffeCompatError(str(error).partition("\n")[0]) from error


def _pool(kind: str, window: ops.Sliding, x: Tensor) -> Tensor:
    """A wider pad at the far end is what torch calls `ceil_mode`."""
    pads, ceil = window.before, window.after != window.before
    if any(2 * pad > kernel for pad, kernel in zip(pads, window.kernel, strict=True)):  # more than torch allows
        (top, left), (bottom, right) = pads, window.after
        x = functional.pad(x, (left, right, top, bottom), value=-torch.inf if kind == "max" else 0)
        pads, ceil = (0, 0), False
    if kind == "max":
        return functional.max_pool2d(x, window.kernel, window.stride, pads, ceil_mode=ceil)
    return functional.avg_pool2d(x, window.kernel, window.stride, pads, ceil, kind == "padded mean")


def _enlarge(op: ops.Enlarge, x: Tensor) -> Tensor:
    # torch can also line up the first pixels, but only if it lines up the last ones: so one more is added, and cut off.
    more = int(not op.centred)
    height, width = op.shapes(x.shape)[0][2:]
    padded = functional.pad(x, (1, 1 + more, 1, 1 + more))
    size = (height + more, width + more)
    enlarged: Tensor = functional.interpolate(padded, size, mode="bilinear", align_corners=not op.centred)
    return enlarged[:, :, :height, :width]


def _stretch(op: ops.Stretch, x: Tensor) -> Tensor:
    def sources(size: int) -> Tensor:
        lines = torch.arange(size + 2 * op.count, device=x.device)
        far = size - 1 - op.depth + op.count
        return lines - (lines - op.depth).clamp(0, op.count) - (lines - far).clamp(0, op.count)

    return x.permute(0, 2, 3, 1)[:, sources(x.shape[2])[:, None], sources(x.shape[3])].permute(0, 3, 1, 2)
