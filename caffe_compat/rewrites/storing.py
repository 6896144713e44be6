"""A graph without opaque layers as JSON and arrays, so that it can be kept without pickling."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.rewrites import ops
from caffe_compat.rewrites.graph import Graph, Node

_CLASSES = {kind.__name__: kind for kind in (Graph, Node, ops.Sliding, *ops.Op.__subclasses__())}


def pack_graph(graph: Graph) -> tuple[object, dict[str, NDArray[Any]]]:
    arrays: dict[str, NDArray[Any]] = {}

    def packed(value: object) -> object:
        if isinstance(value, np.ndarray):
            name = str(len(arrays))
            arrays[name] = value
            return {"array": name}
        if is_dataclass(value):
            return {"class": type(value).__name__, "fields": packed(vars(value))}
        if isinstance(value, dict):
            return {"items": {key: packed(each) for key, each in value.items()}}
        return list(map(packed, value)) if isinstance(value, tuple) else value

    return packed(graph), arrays


def unpack_graph(packed: object, arrays: Mapping[str, NDArray[Any]]) -> Graph:
    def unpacked(value: object) -> Any:
        match value:
            case {"array": name}:
                return arrays[name]
            case {"class": name, "fields": fields}:
                return _CLASSES[name](**unpacked(fields))
            case {"items": items}:
                return {key: unpacked(each) for key, each in items.items()}
        return tuple(map(unpacked, value)) if isinstance(value, list) else value

    graph: Graph = unpacked(packed)
    return graph
