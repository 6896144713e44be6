"""A small language for vector kernels. Python runs once, to write the kernel; LLVM compiles what it wrote.

A Python loop is therefore unrolled, and `Code.loop` is one that the kernel runs. Memory is addressed in words of four
bytes, each a float32 or a pair of int16.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, get_type_hints

from llvmlite import ir

INT, _I32, _I16, _FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(16), ir.FloatType()
POINTER = _FLOAT.as_pointer()
# Adding this to a small float32 leaves it, rounded, in the low bits.
_ROUNDER = 1.5 * 2**23
# Its power of e is about the smallest normal float32.
LEAST_EXPONENT = -87


@dataclass(frozen=True)
class Value:
    """An integer, a pointer or a vector of floats, with Python's arithmetic. Division is for non-negative numbers."""

    builder: Any
    raw: Any

    @property
    def _is_vector(self) -> bool:
        return isinstance(self.raw.type, ir.VectorType)

    def _like(self, other: Operand) -> Any:
        if isinstance(other, Value):
            return other.raw
        return self.raw.type([float(other)] * self.raw.type.count) if self._is_vector else INT(other)

    def _apply(self, whole: str, real: str, other: Operand) -> Value:
        if self._is_vector:  # "contract" lets a product and a sum become one instruction
            return Value(self.builder, getattr(self.builder, real)(self.raw, self._like(other), flags=["contract"]))
        return Value(self.builder, getattr(self.builder, whole)(self.raw, self._like(other)))

    def _compare(self, relation: str, other: Operand) -> Value:
        compare = self.builder.fcmp_ordered if self._is_vector else self.builder.icmp_signed
        return Value(self.builder, compare(relation, self.raw, self._like(other)))

    def __add__(self, other: Operand) -> Value:
        if self.raw.type == POINTER:
            return Value(self.builder, self.builder.gep(self.raw, [self._like(other)]))
        return self._apply("add", "fadd", other)

    def __sub__(self, other: Operand) -> Value:
        return self._apply("sub", "fsub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._apply("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._apply("udiv", "fdiv", other)

    __floordiv__ = __truediv__

    def __mod__(self, other: Operand) -> Value:
        return self._apply("urem", "frem", other)

    def __and__(self, other: Value) -> Value:
        return Value(self.builder, self.builder.and_(self.raw, other.raw))

    def __lshift__(self, bits: Value) -> Value:
        return Value(self.builder, self.builder.shl(self.raw, bits.raw))

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def within(self, stop: Value) -> Value:
        """Whether 0 <= self < stop."""
        return Value(self.builder, self.builder.icmp_unsigned("<", self.raw, stop.raw))

    def choose(self, if_true: Value, if_false: Operand) -> Value:
        return Value(self.builder, self.builder.select(self.raw, if_true.raw, if_true._like(if_false)))

    def at_most(self, limit: Operand) -> Value:
        return (self < limit).choose(self, limit)

    def at_least(self, limit: Operand) -> Value:
        """A NaN stays a NaN."""
        return (self < limit).choose(Value(self.builder, self._like(limit)), self)


Operand = Value | int | float
Pointer = Value
# The fields of a job, which is a NamedTuple of a kernel's arguments. While the kernel is being written they are Values.
Array = Annotated[Any, "a float32 array"]
Number = Annotated[Any, "an integer"]
Picture = Annotated[Any, "an (H, W, C) float32 array whose channels lie side by side; in the kernel, a Pixels"]
# The arguments that a Picture takes.
PICTURE_WORDS = 6
# The words in a cache line.
LINE = 16


@cache
def field_kinds(job_class: type) -> list[object]:
    return list(get_type_hints(job_class, include_extras=True).values())


@dataclass(frozen=True)
class Pixels:
    """A picture in a kernel: where it starts, its shape, and the words from one row and one column to the next."""

    start: Pointer
    rows: Value
    columns: Value
    channels: Value
    down: Value
    across: Value

    def at(self, row: Value, column: Value) -> Pointer:
        return self.start + (row * self.down + column * self.across)

    def moved(self, words: Value) -> Pixels:
        return replace(self, start=self.start + words)

    def numbered(self, pixel: Value) -> Pointer:
        """For a picture with no further gap between its rows."""
        return self.start + pixel * self.across


@dataclass
class Loop:
    index: Value
    # What the loop carries from turn to turn. Assign the next turn's; after the loop these are the last.
    values: list[Value]


class Code:
    """The body of one kernel, for vectors of `lanes` floats."""

    def __init__(self, function: Any, lanes: int) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.lanes = lanes
        # The number of the task, and memory that belongs to the thread.
        self.task, self.scratch = map(self.value, function.args[1:])
        self._floats, self._words = ir.VectorType(_FLOAT, lanes), ir.VectorType(_I32, lanes)

    def value(self, raw: Any) -> Value:
        return Value(self.builder, raw)

    def call(self, name: str, returns: Any, *arguments: Any) -> Any:
        module = self.builder.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(returns, [each.type for each in arguments]), name)
        return self.builder.call(module.globals[name], arguments)

    @contextmanager
    def loop(self, stop: Operand, carried: Sequence[Value] = (), step: Operand = 1) -> Iterator[Loop]:
        """Over `range(0, stop, step)`, which must not be empty."""
        builder, before = self.builder, self.builder.block
        body, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        firsts = [INT(0), *(each.raw for each in carried)]
        merges = [builder.phi(first.type) for first in firsts]
        loop = Loop(self.value(merges[0]), [self.value(each) for each in merges[1:]])
        yield loop
        following = loop.index + step
        for merge, first, later in zip(merges, firsts, [following, *loop.values], strict=True):
            merge.add_incoming(first, before)
            merge.add_incoming(later.raw, builder.block)
        builder.cbranch((following < stop).raw, body, after)
        builder.position_at_end(after)

    def only_if(self, condition: Value) -> Any:
        return self.builder.if_then(condition.raw)

    def return_now(self) -> None:
        """As the last statement under `only_if`."""
        self.builder.ret_void()

    def integer(self, number: int) -> Value:
        return self.value(INT(number))

    def splat(self, number: float) -> Value:
        return self.value(self._floats([number] * self.lanes))

    def spread(self, integer: Value) -> Value:
        """An integer as a float in every lane."""
        return self.value(self._repeated(self.builder.sitofp(integer.raw, _FLOAT)))

    def broadcast(self, place: Pointer) -> Value:
        """One word in every lane."""
        return self.value(self._repeated(self.builder.load(place.raw)))

    def load(self, place: Pointer, count: Value | None = None) -> Value:
        """With a `count`, only so many words are read, at most, and the other lanes are zero."""
        address = self.builder.bitcast(place.raw, self._floats.as_pointer())
        if count is None:
            return self.value(self.builder.load(address, align=4))
        name, zeros = f"llvm.masked.load.v{self.lanes}f32.p0", self.splat(0).raw
        return self.value(self.call(name, self._floats, address, _I32(4), self._mask(count), zeros))

    def store(self, place: Pointer, vector: Value, count: Value | None = None) -> None:
        address = self.builder.bitcast(place.raw, vector.raw.type.as_pointer())
        if count is None:
            self.builder.store(vector.raw, address, align=4)
            return
        # A masked store takes some processors twenty times as long.
        with self.builder.if_else((count < self.lanes).raw) as (partly, wholly):
            with partly:
                name = f"llvm.masked.store.v{self.lanes}f32.p0"
                self.call(name, ir.VoidType(), vector.raw, address, _I32(4), self._mask(count))
            with wholly:
                self.builder.store(vector.raw, address, align=4)

    def copy_word(self, target: Pointer, source: Pointer) -> None:
        self.builder.store(self.builder.load(source.raw), target.raw)

    def table(self, length: int) -> Pointer:
        """Room on the stack for so many pointers, for `put` and `get`."""
        with self.builder.goto_entry_block():
            return self.value(self.builder.bitcast(self.builder.alloca(INT, length), POINTER))

    def put(self, table: Pointer, index: Operand, pointer: Pointer) -> None:
        self.builder.store(pointer.raw, self._slot(table, index))

    def get(self, table: Pointer, index: Operand) -> Pointer:
        return self.value(self.builder.load(self._slot(table, index)))

    def read_integer(self, table: Pointer, index: Operand) -> Value:
        """From an array of int64."""
        return self.value(self.builder.ptrtoint(self.get(table, index).raw, INT))

    def put_integer(self, table: Pointer, index: Operand, integer: Value) -> None:
        self.put(table, index, self.value(self.builder.inttoptr(integer.raw, POINTER)))

    def nonzero_lanes(self, vector: Value) -> Value:
        """An integer with a bit for each lane. A NaN is not zero."""
        lanes = self.builder.fcmp_unordered("!=", vector.raw, self.splat(0).raw)
        return self.value(self.builder.zext(self.builder.bitcast(lanes, ir.IntType(self.lanes)), INT))

    def count_bits(self, integer: Value) -> Value:
        return self.value(self.builder.ctpop(integer.raw))

    def lowest_bit(self, integer: Value) -> Value:
        """Its position. The integer must not be zero."""
        return self.value(self.builder.cttz(integer.raw, ir.IntType(1)(1)))

    def prefetch(self, place: Pointer) -> None:
        """Into the second-level cache. Any address will do."""
        self.call("llvm.prefetch.p0", ir.VoidType(), place.raw, _I32(0), _I32(2), _I32(1))

    def magnitude(self, vector: Value) -> Value:
        return self.value(self.call(f"llvm.fabs.v{self.lanes}f32", self._floats, vector.raw))

    def root(self, vector: Value) -> Value:
        return self.value(self.call(f"llvm.sqrt.v{self.lanes}f32", self._floats, vector.raw))

    def exp(self, vector: Value) -> Value:
        """For values of 0 or less. Below LEAST_EXPONENT it gives next to nothing."""
        x = vector.at_least(LEAST_EXPONENT)
        rounded = x * (1 / math.log(2)) + _ROUNDER
        whole = rounded - _ROUNDER
        # log(2) in two parts, of which the first is exact when multiplied.
        rest, series = x - whole * 0.693359375 - whole * (math.log(2) - 0.693359375), self.splat(1 / 720)
        for order in reversed(range(6)):
            series = series * rest + 1 / math.factorial(order)
        exponents = self.builder.shl(
            self.builder.bitcast((rounded + 127).raw, self._words), self._words([23] * self.lanes)
        )
        return series * self.value(self.builder.bitcast(exponents, self._floats))

    def first_lanes(self, vector: Value, count: Value, others: float = 0) -> Value:
        return self.value(self._mask(count)).choose(vector, others)

    def across(self, combine: Callable[[Value, Value], Value], vector: Value) -> Value:
        """All the lanes combined, in every lane."""
        for bit in range(self.lanes.bit_length() - 1):
            swap = self._words([lane ^ (1 << bit) for lane in range(self.lanes)])
            vector = combine(vector, self.value(self.builder.shuffle_vector(vector.raw, vector.raw, swap)))
        return vector

    def to_int16(self, vector: Value) -> Value:
        """Rounded, and half as many words. The floats must be in range."""
        bits = self.builder.bitcast((vector + _ROUNDER).raw, self._words)
        return self.value(self.builder.trunc(bits, ir.VectorType(_I16, self.lanes)))

    def to_pairs(self, first: Value, second: Value) -> Value:
        """As `to_int16`, with a lane of each in every word."""
        kind = ir.VectorType(_I32, 2 * self.lanes)
        order = kind([lane + half for lane in range(self.lanes) for half in (0, self.lanes)])
        both = self.builder.shuffle_vector(self.to_int16(first).raw, self.to_int16(second).raw, order)
        return self.value(self.builder.bitcast(both, self._floats))

    def add_pair_products(self, sums: Value, a: Value, b: Value) -> Value:
        """Each word of `a` and `b` is two int16, and each of `sums` an int32, although all pass for floats."""
        name = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}[self.lanes]
        pairs = [self.builder.bitcast(each.raw, ir.VectorType(_I16, 2 * self.lanes)) for each in (a, b)]
        total = self.builder.add(self.builder.bitcast(sums.raw, self._words), self.call(name, self._words, *pairs))
        return self.value(self.builder.bitcast(total, self._floats))

    def from_int32(self, vector: Value) -> Value:
        return self.value(self.builder.sitofp(self.builder.bitcast(vector.raw, self._words), self._floats))

    def _repeated(self, scalar: Any) -> Any:
        vector = self.builder.insert_element(ir.VectorType(scalar.type, self.lanes)(ir.Undefined), scalar, _I32(0))
        return self.builder.shuffle_vector(vector, vector, self._words(None))

    def _mask(self, count: Value) -> Any:
        limit = self._repeated(self.builder.trunc(count.raw, _I32))
        return self.builder.icmp_signed("<", self._words(list(range(self.lanes))), limit)

    def _slot(self, table: Pointer, index: Operand) -> Any:
        offset = index.raw if isinstance(index, Value) else INT(index)
        return self.builder.gep(self.builder.bitcast(table.raw, POINTER.as_pointer()), [offset])
