"""Convolution in fp16 on a GPU."""

import logging
import re
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.graph import ops
from caffe_compat.layers import torch_ops
from caffe_compat.layers.base import channels_last

logger = logging.getLogger(__name__)

# Tensor cores take half-precision channels eight at a time.
_ALIGNMENT = 8
_NO_KERNEL = re.compile(r"unable to find an engine|CUDNN_STATUS_(NOT_SUPPORTED|BAD_PARAM)")


class TensorCoreConvolution:
    """Pads the channels with zeros, and has cuDNN add and rectify in the same kernel where it can."""

    def __init__(self, op: ops.Conv) -> None:
        self._outputs = op.outputs
        more_outputs, self._more_inputs = (-count % _ALIGNMENT for count in op.weight.shape[:2])
        weight = channels_last(functional.pad(op.weight, (0, 0, 0, 0, 0, self._more_inputs, 0, more_outputs)))
        self._op = replace(op, weight=weight, bias=functional.pad(op.bias, (0, more_outputs)))
        self._fused = op.relu and not more_outputs and not torch.version.hip

    def __call__(self, x: Tensor, *addend: Tensor) -> Tensor:
        op = self._op
        if self._more_inputs:
            x = functional.pad(x.permute(0, 2, 3, 1), (0, self._more_inputs)).permute(0, 3, 1, 2)
        if self._fused:
            settings = (op.bias, op.window.stride, op.window.before, op.window.dilation, 1)
            try:
                if addend:
                    return torch.cudnn_convolution_add_relu(x, op.weight, addend[0], 1, *settings)
                return torch.cudnn_convolution_relu(x, op.weight, *settings)
            except RuntimeError as error:
                if not _NO_KERNEL.search(str(error)):
                    raise
                logger.debug("cuDNN has no fused kernel for this convolution: %s", error)
                self._fused = False
        y: Tensor = torch_ops.run(replace(op, relu=False), x)[:, : self._outputs]
        y = y.add_(*addend) if addend else y
        return y.relu_() if op.relu else y
