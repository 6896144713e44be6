"""What every operation declares."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Protocol, Self

from numpy.typing import DTypeLike

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.geometry import Grids, Reach, grids_through
from caffe_compat.schema.shapes import Shape

# A NumPy array in a graph. While a layer runs on torch it is a tensor, and a missing bias is None.
Array = Any
OnnxValue = Any
TO_THE_END = 2**31 - 1


class OnnxWriter(Protocol):
    """What `to_onnx` writes with; see converters/onnx/writer.py."""

    opset: int

    def node(self, kind: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> OnnxValue: ...
    def constant(self, values: Any, dtype: DTypeLike) -> OnnxValue: ...
    def cast(self, value: OnnxValue, dtype: DTypeLike) -> OnnxValue: ...
    def integers(self, value: OnnxValue) -> OnnxValue: ...
    def shape(self, value: OnnxValue) -> tuple[int | None, ...]: ...
    def sizes(self, value: OnnxValue, start: int, stop: int) -> OnnxValue: ...
    def slice(self, value: OnnxValue, starts: Any, stops: Any, axes: Iterable[int]) -> OnnxValue: ...
    def reduce(self, kind: str, value: OnnxValue, axes: Sequence[int]) -> OnnxValue: ...


@dataclass(frozen=True, eq=False)
class Op:
    """An operation's settings and weights, with its shapes, its reach and its ONNX form."""

    # In reduced precision, its arithmetic is "reduced" too, stays "fp32", or has the widest type of its "inputs".
    precision: ClassVar[Literal["reduced", "fp32", "inputs"]] = "inputs"
    # The inputs from this one on give only their size.
    first_size_input: ClassVar[int | None] = None
    # Whether a rounding error can give quite another answer, as it does in an argmax.
    discontinuous: ClassVar[bool] = False
    # Whether it computes nothing, and only moves values.
    moves_only: ClassVar[bool] = False

    @property
    def sizes_vary(self) -> bool:
        """Whether the outputs' sizes depend on values. `shapes` then gives an example."""
        return False

    @property
    def mixes_samples(self) -> bool:
        """Whether running a batch differs from running its samples one by one."""
        return False

    def shapes(self, *inputs: Shape) -> list[Shape]:
        """The outputs' shapes, or a CaffeCompatError if the inputs do not suit."""
        return [inputs[0]]

    def cost(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
        """Multiply-adds where it multiplies by a matrix of weights; otherwise one for each value that it reads."""
        return 0 if self.moves_only else sum(map(math.prod, inputs[: self.first_size_input]))

    def reach(self, axis: int) -> Reach | None:
        """What an output pixel depends on along the rows (0) or columns (1). None if that may be anything."""
        return None

    def grids(self, inputs: Sequence[tuple[Shape, Grids]], output: Shape) -> Grids:
        """Where the output's pixels lie. Without a reach, they lie on those of the first input of their size."""
        rows, columns = self.reach(0), self.reach(1)
        if rows and columns:
            return grids_through(inputs[0][1], (rows, columns))
        return next((grids for shape, grids in inputs if shape[2:] == output[2:]), None)

    def to_onnx(self, onnx: OnnxWriter, *inputs: OnnxValue) -> OnnxValue:
        """Write standard nodes that are valid from opset 13 on, and give the output or a sequence of them."""
        raise NotImplementedError

    def compute(self, xp: Any, *inputs: Array) -> Any:
        """Written where the same code serves `xp` as NumPy and as torch. Every back end can then run the operation."""
        raise NotImplementedError

    def with_arrays(self, convert: Callable[[Array], Array]) -> Self:
        """The same operation with each of its weights converted."""
        arrays = {name: convert(value) for name, value in vars(self).items() if hasattr(value, "dtype")}
        return replace(self, **arrays) if arrays else self


@dataclass(frozen=True, eq=False)
class Pointwise(Op):
    """Each output pixel depends on the same pixel of the inputs only."""

    def reach(self, axis: int) -> Reach | None:
        return Reach()


@dataclass(frozen=True)
class AlongAxis(Op):
    axis: int

    @property
    def mixes_samples(self) -> bool:
        return self.axis == 0

    def reach(self, axis: int) -> Reach | None:
        return Reach() if self.axis == 1 else None


@dataclass(frozen=True, eq=False)
class Opaque(Op):
    """A layer that is not written in operations. It runs as the torch module that it is, and is traced for ONNX."""

    layer: Any
    precision = "fp32"  # it may pass indices
    discontinuous = True

    @property
    def sizes_vary(self) -> bool:
        return bool(self.layer.sizes_vary)

    @property
    def mixes_samples(self) -> bool:
        return True

    def shapes(self, *inputs: Shape) -> list[Shape]:
        try:
            return list(self.layer.top_shapes(*inputs))
        except (RuntimeError, IndexError, ValueError) as error:  # how torch refuses a shape
            raise CaffeCompatError(str(error).partition("\n")[0]) from error

    def grids(self, inputs: Sequence[tuple[Shape, Grids]], output: Shape) -> Grids:
        grids: Grids = self.layer.top_grids(inputs, output)
        return grids


def per_channel(values: Array, rank: int) -> Array:
    """One value for each channel, shaped to run along axis 1 of a blob. A scalar stays as it is."""
    return values.reshape(-1, *[1] * (rank - 2)) if values.ndim else values
