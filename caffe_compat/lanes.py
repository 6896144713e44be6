"""Vectors of eight float32 for compiled functions, for loops that numba would not vectorise by itself.

They take `abs`, and `+ - * /` with each other and with numbers. Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 8
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
_VECTOR, _INDICES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class _Lanes(types.Type):  # type: ignore[misc]
    pass


_LANES = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _LANES:
        return value
    first = builder.insert_element(_VECTOR(None), context.cast(builder, value, kind, types.float32), ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INDICES(None))


def _define(function: Callable[..., Any], instruction: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = (_vector(context, builder, *each) for each in zip(values, signature.args, strict=True))
        return getattr(builder, instruction)(*vectors, flags=["contract"])

    type_callable(function)(lambda _: lambda a, b: _LANES if _LANES in (a, b) else None)
    for kinds in ((_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)):
        lower_builtin(function, *kinds)(lower)


def _call(builder: Any, name: str, returns: Any, *values: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(returns, [each.type for each in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v8f32"), values, **flags)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _define(getattr(operator, _prefix + _name), _instruction)
type_callable(abs)(lambda _: lambda a: a if a == _LANES else None)
lower_builtin(abs, _Lanes)(lambda _, builder, __, values: _call(builder, "fabs", _VECTOR, *values))


def _address(context: Any, builder: Any, signature: Any, values: Any, vector: Any = _VECTOR) -> Any:
    kind, places = signature.args[:2]
    parts = zip(cgutils.unpack_tuple(builder, values[1]), places, strict=True)
    indices = [context.cast(builder, *each, types.intp) for each in parts]
    array = context.make_array(kind)(context, builder, values[0])
    return builder.bitcast(cgutils.get_item_pointer(context, builder, kind, array, indices), vector.as_pointer())


def _holds(array: Any, numbers: Any) -> bool:
    return bool(array.dtype == numbers and array.layout == "C")


@intrinsic
def load(_: Any, array: Any, place: Any) -> Any:
    """`load(array, (y, x))` is `array[y, x : x + 8]`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return (_LANES(array, place), lower) if _holds(array, types.float32) else None


@intrinsic
def load_bytes(_: Any, array: Any, place: Any) -> Any:
    """As `load`, from an array of uint8."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, ir.VectorType(ir.IntType(8), LANES))
        return builder.uitofp(builder.load(address, align=1), _VECTOR)

    return (_LANES(array, place), lower) if _holds(array, types.uint8) else None


@intrinsic
def load_alternate(_: Any, array: Any, place: Any) -> Any:
    """`load_alternate(array, (y, x))` is `array[y, x : x + 16 : 2]`. It reads all sixteen."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values)
        halves = (builder.load(cgutils.gep(builder, address, half), align=4) for half in (0, 1))
        return builder.shuffle_vector(*halves, _INDICES(list(range(0, 2 * LANES, 2))))

    return (_LANES(array, place), lower) if _holds(array, types.float32) else None


@intrinsic
def store(_: Any, array: Any, place: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values), align=4)

    return (types.void(array, place, _LANES), lower) if _holds(array, types.float32) else None


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """The number in every lane."""
    return _LANES(number), lambda context, builder, _, values: _vector(context, builder, values[0], number)


@intrinsic
def root(_: Any, vector: Any) -> Any:
    return _LANES(_LANES), lambda _, builder, __, values: _call(builder, "sqrt", _VECTOR, *values)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        start = ir.FloatType()(-0.0)
        return _call(builder, "vector.reduce.fadd", start.type, start, *values, fastmath=["reassoc"])

    return types.float32(_LANES), lower
