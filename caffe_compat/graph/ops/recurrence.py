"""Operations that go through a sequence step by step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffe_compat.graph.ops.base import Array, OnnxValue, OnnxWriter, Op
from caffe_compat.schema.shapes import Shape, require_channels


@dataclass(frozen=True, eq=False)
class LSTM(Op):
    """From (steps, streams, inputs) to (steps, streams, outputs), starting from zeros.

    The weights' rows are those of the input, forget, output and cell gates, in that order.
    """

    weight: Array
    recurrence: Array
    bias: Array
    precision = "fp32"

    @property
    def mixes_samples(self) -> bool:
        return True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        (x,) = inputs
        require_channels(x, self.weight.shape[1], axis=2)
        return [(*x[:2], self.recurrence.shape[1])]

    def cost(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
        steps, streams, width = outputs[0]
        return steps * streams * 4 * width * (inputs[0][2] + width)

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        width = self.recurrence.shape[1]
        order = np.arange(4 * width).reshape(4, width)[[0, 2, 1, 3]].ravel()  # ONNX has the output gate second
        bias = np.concatenate([self.bias[order], np.zeros_like(self.bias)])
        weights = (each[None] for each in (self.weight[order], self.recurrence[order], bias))
        return onnx.node("Squeeze", onnx.node("LSTM", *inputs, *weights, hidden_size=width), (1,))

    def compute(self, xp: Any, x: Array) -> Array:
        width = self.recurrence.shape[1]
        drives = (x.reshape(-1, x.shape[2]) @ self.weight.T + self.bias).reshape(*x.shape[:2], -1)
        hidden = cell = xp.zeros_like(drives[0, :, :width])
        history = []
        for drive in drives:
            gates = drive + hidden @ self.recurrence.T
            opened = xp.tanh(gates[:, : 3 * width] / 2) / 2 + 0.5  # the sigmoid
            cell = opened[:, width : 2 * width] * cell + opened[:, :width] * xp.tanh(gates[:, 3 * width :])
            hidden = opened[:, 2 * width :] * xp.tanh(cell)
            history.append(hidden)
        return xp.stack(history)
