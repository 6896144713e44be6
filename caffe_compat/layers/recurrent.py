"""Caffe's recurrent layers. Their bottoms are (time, stream, ...), and markers that are 0 where a sequence begins."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer, Layer, refuse_fields, require_positive
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.shapes import Shape, show_shape


def lstm_step(cell: Tensor, gates: Tensor, continues: Tensor) -> tuple[Tensor, Tensor]:
    """The next cell and hidden state, from the inputs to the input, forget, output and cell gates."""
    remember, keep, show, news = gates.reshape(*cell.shape[:-1], 4, -1).unbind(-2)
    cell = continues * keep.sigmoid() * cell + remember.sigmoid() * news.tanh()
    return cell, show.sigmoid() * cell.tanh()


@built_in("LSTMUnit")
class LSTMUnit(Layer):
    bottoms = (3, 3)
    tops = (2, 2)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        cell = bottoms[0]
        if len(cell) != 3 or bottoms != ((1, *cell[1:]), (1, cell[1], 4 * cell[2]), (1, cell[1])):
            raise CaffeCompatError(f"needs 1xNxD, 1xNx4D and 1xN, not {', '.join(map(show_shape, bottoms))}")
        return [cell, cell]

    def forward(self, cell: Tensor, gates: Tensor, continues: Tensor) -> tuple[Tensor, Tensor]:
        return lstm_step(cell, gates, continues.detach()[..., None])


class Recurrent(Layer):
    """A third bottom is a static input, one for each stream.

    With `expose_hidden` the states come as the last bottoms and go as the last tops. Without it, each call goes on from
    the end of the one before, as in Caffe; an exported network starts every call from zeros.
    """

    bottoms = (2, 5)
    tops = (1, 3)
    states: ClassVar[int]
    gates: ClassVar[int]

    def setup(self, *bottoms: Shape) -> None:
        self.options = options = self.spec.recurrent_param
        require_positive(options, "num_output")
        self.width: int = options.num_output
        self.exposed = self.states if options.expose_hidden else 0
        self.inputs = len(bottoms) - self.exposed
        if self.inputs not in (2, 3) or len(bottoms[0]) < 2:
            hidden = f", then {self.exposed} hidden state(s)" if self.exposed else ""
            raise CaffeCompatError(f"its bottoms are the input (TxNx...), the markers, perhaps a static input{hidden}")
        self.steps = bottoms[0][0]
        self.carried: Sequence[Tensor] = ()
        self.add_blob((self.gates * self.width, math.prod(bottoms[0][2:])), options.weight_filler)
        self.add_blob((self.gates * self.width,), options.bias_filler)
        if self.inputs == 3:
            self.add_blob((self.gates * self.width, math.prod(bottoms[2][1:])), options.weight_filler)
        self.add_blob((self.gates * self.width, self.width), options.weight_filler)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        streams = bottoms[0][1]
        state = (1, streams, self.width)
        wanted = [(self.steps, streams, self.blobs[0].shape[1]), (self.steps, streams)]
        given = [(*bottoms[0][:2], math.prod(bottoms[0][2:])), bottoms[1]]
        if self.inputs == 3:
            wanted.append((streams, self.blobs[2].shape[1]))
            given.append((*bottoms[2][:1], math.prod(bottoms[2][1:])))
        wanted += [state] * self.exposed
        if [*given, *bottoms[self.inputs :]] != wanted:
            shown = (", ".join(map(show_shape, shapes)) for shapes in (wanted, bottoms))
            raise CaffeCompatError("needs bottoms of {}, not {}".format(*shown))
        return [(self.steps, streams, self.width), *[state] * self.exposed]

    def can_replay(self) -> bool:
        return False

    def is_repeatable(self) -> bool:
        return False

    def forget(self) -> None:
        self.carried = ()

    def step(self, drive: Tensor, continues: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        """The next state, the hidden one first."""
        raise NotImplementedError

    def output(self, hidden: Tensor) -> Tensor:
        return hidden

    def forward(self, x: Tensor, markers: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        drives = functional.linear(x.reshape(*x.shape[:2], -1), self.blobs[0], self.blobs[1])
        if self.inputs == 3:
            drives = drives + functional.linear(others[0].reshape(x.shape[1], -1), self.blobs[2])
        carries = not self.exposed and not torch.compiler.is_exporting()
        state: Sequence[Tensor] = [drives.new_zeros(x.shape[1], self.width)] * self.states
        if self.exposed:
            state = [blob[0] for blob in others[-self.exposed :]]
        elif carries and self.carried and len(self.carried[0]) == x.shape[1]:
            state = [blob.to(drives) for blob in self.carried]
        history = []
        for drive, continues in zip(drives.unbind(), markers.detach()[..., None].unbind(), strict=True):
            recurrence = functional.linear(state[0] * continues, self.blobs[self.inputs])
            state = self.step(drive + recurrence, continues, state)
            history.append(state[0])
        if carries:
            self.carried = [blob.detach() for blob in state]
        return self.output(torch.stack(history)), *(blob[None] for blob in state[: self.exposed])


@built_in("LSTM")
class LSTM(Recurrent):
    """A call goes on from the last one's state until `net.forget()`.

    An export starts each call from zeros and has a fixed number of time steps; `expose_hidden` passes the state in and
    out.
    """

    states, gates = 2, 4

    def step(self, drive: Tensor, continues: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        return lstm_step(state[1], drive, continues)[::-1]


@built_in("RNN")
class RNN(Recurrent):
    """It keeps its state, and exports, as `LSTM` does."""

    states = gates = 1

    def setup(self, *bottoms: Shape) -> None:
        super().setup(*bottoms)
        self.add_blob((self.width, self.width), self.options.weight_filler)
        self.add_blob((self.width,), self.options.bias_filler)

    def step(self, drive: Tensor, continues: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        return (drive.tanh(),)

    def output(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, *self.blobs[-2:]).tanh()


@built_in("Lstm")
class Lstm(GraphLayer):
    """CTPN's. It takes no markers, and every call starts from zeros, so the number of time steps is free.

    It does not train with `clipping_threshold`.
    """

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.lstm_param
        require_positive(settings, "num_output")
        refuse_fields(settings, "batch_size", *["clipping_threshold"] * self.training)
        if len(bottoms[0]) < 3:
            raise CaffeCompatError(f"needs a bottom of time steps x streams x values, not {show_shape(bottoms[0])}")
        gates = 4 * settings.num_output
        self.add_blob((gates, math.prod(bottoms[0][2:])), settings.weight_filler)
        self.add_blob((gates, settings.num_output), settings.weight_filler)
        self.add_blob((gates,), settings.bias_filler)

    def forward(self, x: Value) -> Value:
        return apply(ops.LSTM(*self.blobs), apply(ops.Reshape((-1,), 2, x.ndim), x))
