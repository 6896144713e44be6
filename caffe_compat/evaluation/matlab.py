"""Maps in MATLAB files: the annotations of BSDS and VSB100, and plain matrices."""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from caffe_compat.errors import CaffeCompatError, listing, located
from caffe_compat.files import PathLike, read_bytes
from caffe_compat.media import Array

MOST_BYTES = 2**28  # of the file, and of its content when inflated
MOST_VALUES = 2**27
MOST_ARRAYS = 1000

Field = Literal["Boundaries", "Segmentation", "matrix"]

_HEADER_BYTES = 128
_MATRIX, _COMPRESSED = 14, 15  # types of element
_CONTAINERS = (1, 2, 3)  # classes of array: cell, struct and object
_OPAQUE = 17  # the one class that has no dimensions
_COMPLEX = 0x800
_MOST_NAME_BYTES = 2**14


def read_matlab(path: PathLike) -> dict[Field, list[Array]]:
    """Each annotator's (H, W) `groundTruth{k}.Boundaries` and `.Segmentation`, or else the file's one matrix."""
    content = read_bytes(path, MOST_BYTES)
    with located(path):
        variables = _load(content)
        truth = variables.get("groundTruth")
        if truth is not None and truth.dtype.kind in "OV":
            return _annotators(truth)
        if _is_map(variables.get("ucm2")):  # BSDS's hierarchies have a row and a column between any two pixels
            return {"matrix": [variables["ucm2"][2::2, 2::2]]}
        names = ["groundTruth"] if _is_map(truth) else [name for name, value in variables.items() if _is_map(value)]
        if len(names) != 1:
            raise CaffeCompatError(
                f"expected groundTruth or one (H, W) matrix, but found {listing(variables) or 'no variable'}"
            )
        return {"matrix": [variables[names[0]]]}


def _is_map(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 2 and min(value.shape) > 1 and value.dtype.kind in "buif"


def _dense(value: Any) -> Any:
    return value.toarray() if hasattr(value, "toarray") else value


def _annotators(stored: Array) -> dict[Field, list[Array]]:
    """Annotators come as a cell array of structs, or as one struct array."""
    structs = [each for entry in np.ravel(stored) for each in np.ravel(entry)]
    names: tuple[Field, ...] = ("Boundaries", "Segmentation")
    fields = {
        field: [_dense(each[field]) for each in structs]
        for field in names
        if all(field in (getattr(each, "dtype", np.dtype(int)).names or ()) for each in structs)
    }
    maps = [one for field in fields.values() for one in field]
    if not all(map(_is_map, maps)) or len({one.shape for one in maps}) != 1:
        raise CaffeCompatError("expected groundTruth{k}.Boundaries or .Segmentation, as maps of one size")
    return fields


def _load(content: bytes) -> dict[str, Any]:
    from scipy.io import loadmat  # slow to import, and `detect --nms` has no use for it

    header = content[:_HEADER_BYTES]
    order = {b"\0\1IM": "<", b"\1\0MI": ">"}.get(header[-4:])
    if order is None:
        raise CaffeCompatError("not a MATLAB file of version 5 to 7; save it with -v7, as -v7.3 is not supported")
    try:
        variables = list(_inflated(memoryview(content), order))
        _check_sizes(variables, order)
        loaded = loadmat(io.BytesIO(b"".join([header, *variables])), spmatrix=False)
        return {name: _dense(value) for name, value in loaded.items() if not name.startswith("__")}
    except CaffeCompatError:
        raise
    except Exception as error:  # SciPy answers damage with many types, from zlib.error to TypeError
        raise CaffeCompatError(f"damaged MATLAB file: {error}") from error


def _inflated(content: memoryview, order: str) -> Iterator[bytes | memoryview]:
    """Each variable's bytes. SciPy would inflate them without a limit."""
    start, room = _HEADER_BYTES, MOST_BYTES
    for _ in range(MOST_ARRAYS + 1):
        if start >= len(content):
            return
        kind, size = struct.unpack_from(f"{order}2I", content, start)
        stored, start = content[start : start + 8 + size], start + 8 + size
        if kind == _COMPRESSED:
            size = struct.unpack(f"{order}2I", zlib.decompressobj().decompress(stored[8:], 8))[1]
        if (room := room - size) < 0:
            raise CaffeCompatError(f"its content inflates to more than the limit of {MOST_BYTES:,} bytes")
        # Asking for a byte more makes zlib go on to its checksum.
        variable = zlib.decompressobj().decompress(stored[8:], 9 + size) if kind == _COMPRESSED else stored
        if len(variable) < 8 + size:
            raise ValueError("it is cut short")
        yield variable[: 8 + size]


def _check_sizes(variables: list[bytes | memoryview], order: str) -> None:
    """SciPy allocates whatever an array's dimensions claim, so they are added up first."""
    elements = values = slots = 0
    for variable in variables:
        start, in_container = 0, False
        while start < len(variable):
            kind, size = struct.unpack_from(f"{order}2I", variable, start)
            start, elements = start + 8, elements + 1
            if kind == _MATRIX and size:  # step inside, past its flags
                flags, _, _, length = struct.unpack_from(f"{order}4I", variable, start + 8)
                sides = () if flags & 0xFF == _OPAQUE else variable[start + 24 : start + 24 + min(length, 128)]
                count = math.prod(np.frombuffer(bytes(sides), f"{order}u4").tolist())
                start, in_container = start + 16, flags & 0xFF in _CONTAINERS
                slots += max(count, 1) if in_container else 1
                values += count * (16 if flags & _COMPLEX else 1)
            elif not kind >> 16:  # otherwise the tag itself holds the data
                start += size + -size % 8
                slots += size // _MOST_NAME_BYTES * MOST_ARRAYS if in_container else 0
            if values > MOST_VALUES or slots > MOST_ARRAYS or elements > 8 * MOST_ARRAYS:
                raise CaffeCompatError(f"it is over the limit of {MOST_VALUES:,} values in {MOST_ARRAYS:,} arrays")
