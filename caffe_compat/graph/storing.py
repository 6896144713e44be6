"""A graph without opaque layers as JSON and arrays, so that it can be kept without pickling."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.graph import ops
from caffe_compat.graph.graph import Graph, Node
from caffe_compat.schema.geometry import Window

_CLASSES = vars(ops) | {kind.__name__: kind for kind in (Graph, Node, Window)}


def pack_graph(graph: Graph, weights: bool = True) -> tuple[object, dict[str, NDArray[Any]]]:
    """Without its `weights`, the graph still tells shapes."""
    arrays: dict[str, NDArray[Any]] = {}

    def packed(value: object) -> object:
        if isinstance(value, np.ndarray | np.generic):
            if not weights:
                return {"shape": value.shape}
            name = str(len(arrays))
            arrays[name] = np.asarray(value)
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
            case {"shape": shape}:
                return np.broadcast_to(np.float32(0), shape)
            case {"class": name, "fields": fields}:
                return _CLASSES[name](**unpacked(fields))
            case {"items": items}:
                return {key: unpacked(each) for key, each in items.items()}
        return tuple(map(unpacked, value)) if isinstance(value, list) else value

    graph: Graph = unpacked(packed)
    return graph
