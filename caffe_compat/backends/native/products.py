"""The matrix product at the heart of both kinds of convolution, and what follows it."""

import math
from dataclasses import dataclass

import numpy as np

from caffe_compat.backends.native.compiling import Target
from caffe_compat.backends.native.fusing import Activation
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.simd import Code, Pixels, Pointer, Value
from caffe_compat.graph import ops

# Reading a word of weights from memory takes about as long as so many multiplications.
_READING_COST = 20
# Abramowitz and Stegun's formula 7.1.26 for the error function, which is within 1.5e-7.
_ERF_SCALE, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@dataclass(frozen=True)
class Block:
    """The sums that stay in registers: for `rows` pixels or tiles, `vectors` vectors of output channels."""

    rows: int
    vectors: int
    lanes: int
    # Whether the channels end within a vector, so that loads and stores need masks.
    ragged: bool

    @classmethod
    def for_channels(cls, outputs: int, target: Target, inputs: int = 0) -> Block:
        needed, widest = -(-outputs // target.lanes), target.registers // 8
        vectors = next(count for count in range(widest, 0, -1) if needed % count == 0)
        return cls(
            6 if vectors == widest else 8, vectors, target.lanes, bool(outputs % target.lanes or inputs % target.lanes)
        )

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cost(self, rows: int, weights: float) -> float:
        """Of a product of so many rows with so many words of weights, in multiplications."""
        return weights * max(rows + -rows % self.rows, _READING_COST)

    def mask(self, remaining: Value) -> Value | None:
        return remaining if self.ragged else None

    def padded(self, values: Floats) -> Floats:
        """An array with one entry for each output channel, as (blocks, width, ...)."""
        if missing := -len(values) % self.width:
            values = np.concatenate([values, np.zeros((missing, *values.shape[1:]), np.float32)])
        return values.reshape(-1, self.width, *values.shape[1:])


def accumulate(
    code: Code, block: Block, sums: list[Value], rows: list[Pointer], weights: Pointer, pairs: bool = False
) -> list[Value]:
    """One step of the product: the word at each row times `block.width` weights. With `pairs`, words are two int16."""
    vectors = [code.load(weights + index * block.lanes) for index in range(block.vectors)]
    factors = [(word, vector) for word in map(code.broadcast, rows) for vector in vectors]
    if pairs:
        return [code.add_pair_products(total, a, b) for total, (a, b) in zip(sums, factors, strict=True)]
    return [total + a * b for total, (a, b) in zip(sums, factors, strict=True)]


@dataclass(frozen=True)
class Ending:
    """What a Conv does with its sums."""

    adds: bool = False
    activation: Activation | None = None

    def store(self, code: Code, y: Value, target: Pointer, addend: Pointer, count: Value | None) -> None:
        y = y + code.load(addend, count) if self.adds else y
        code.store(target, activated(code, self.activation, y), count)


def activated(code: Code, activation: Activation | None, x: Value) -> Value:
    match activation:
        case ops.Relu(slope):
            return (x < 0).choose(x * slope, x) if slope else x.at_least(0)
        case ops.Clip(low, high):
            x = x if low is None else x.at_least(low)
            return x if high is None else (x > high).choose(code.splat(high), x)
        case ops.Sigmoid():
            power = code.exp(code.splat(0) - code.magnitude(x))
            return (x < 0).choose(power, 1) / (power + 1)
        case ops.Gelu():
            size = code.magnitude(x)
            t, tail = code.splat(1) / (size * (_ERF_SCALE / math.sqrt(2)) + 1), code.splat(0)
            for term in _ERF_TERMS:
                tail = (tail + term / 2) * t
            return x.at_least(0) - size * tail * code.exp(x * x * -0.5)
    return x


def cut(rows: int, most: int, blocks: int, block: Block, threads: int, by_weights: bool = False) -> tuple[int, int]:
    """Into how many parts of about `most` to cut the rows, and into how many shares the blocks of outputs.

    Every thread gets as many tasks. `by_weights` is for few rows and many weights: each thread reads only its share.
    """
    shares = min(blocks, threads) if by_weights or rows <= block.rows else 1
    each = max(threads // shares, 1)
    return min(-(-rows // (most * each)) * each, -(-rows // block.rows)), shares


def share_bounds(share: Value, shares: Value, outputs: Value, block: Block) -> tuple[Value, Value]:
    """A share's first output channel, and its number of them in whole blocks."""
    blocks = (outputs + (block.width - 1)) // block.width
    first, following = (blocks * index // shares * block.width for index in (share, share + 1))
    return first, following - first


def part_bounds(part: Value, parts: Value, total: Value, block: Block) -> tuple[Value, Value]:
    """A part's first row and its number of rows. Parts are whole blocks, and differ by one block at most."""
    groups = (total + (block.rows - 1)) // block.rows
    first, following = (groups * index // parts * block.rows for index in (part, part + 1))
    return first, following.at_most(total) - first


def windows(
    code: Code, table: Pointer, source: Pixels, columns: Value, first: Value, count: Value, block: Block
) -> None:
    """Put where each of a part's pixels has its window into the table. Rows past the last pixel repeat it."""
    with code.loop(count + (block.rows - 1), [first // columns, first % columns]) as row:
        y, x = row.values
        code.put(table, row.index, source.at(y, x))
        goes_on, wraps = row.index + 1 < count, (x + 1).equals(columns)
        row.values = [(goes_on & wraps).choose(y + 1, y), goes_on.choose(wraps.choose(code.integer(0), x + 1), x)]
