"""From a graph to a plan for inputs of one size: where each blob lies, and what fills it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from caffe_compat.backends.native import elementwise, numpy_ops
from caffe_compat.backends.native.convolution import Planner
from caffe_compat.backends.native.fusing import Separable
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.plan import Plan, place_of
from caffe_compat.graph import ops
from caffe_compat.graph.graph import Graph, Node
from caffe_compat.schema.shapes import Shape
from caffe_compat.schema.signature import Blobs


def size_only(shape: Shape) -> Floats:
    return np.broadcast_to(np.float32(0), shape)


def is_planar(blob: Floats) -> bool:
    return blob.ndim != 4 or abs(blob.strides[1]) > abs(blob.strides[3])


@dataclass
class Planned:
    plan: Plan
    # For each input, the function that puts it in its place.
    loaders: dict[str, Callable[[Floats], None]]
    outputs: dict[str, Floats]


class GraphPlanner:
    """`planners` has the nodes that have kernels. Of the outputs named in `sizes`, only the shape is wanted."""

    def __init__(self, graph: Graph, planners: Mapping[Node, Planner], sizes: set[str]) -> None:
        self.graph, self._planners, self.sizes = graph, planners, sizes
        self._lifetimes = list(graph.lifetimes())
        self._computation, self._writer = cache(numpy_ops.computation), cache(numpy_ops.writer)
        self._read = {name for node in graph.nodes for name in node.inputs[: node.op.first_size_input]}
        self._read |= set(graph.outputs.values()) - sizes
        self._pads = dict.fromkeys(graph.inputs, 0)
        for node in graph.nodes:
            op = node.op.before if isinstance(node.op, Separable) else node.op
            if isinstance(op, ops.Conv) and node.inputs[0] in self._pads:
                self._pads[node.inputs[0]] = max(self._pads[node.inputs[0]], *op.window.before)
        self._homes = self._find_homes()

    def split(self, groups: Sequence[Sequence[Node]]) -> list[GraphPlanner]:
        """One for each group of nodes, in order. Each gives what later ones need, and its share of the outputs."""
        shapes, parts = self.graph.shapes(), list[GraphPlanner]()
        needed = set(self.graph.outputs.values())
        read = needed - self.sizes
        for nodes in reversed(groups):
            made = [name for node in nodes for name in node.outputs]
            inputs = {name: shapes[name] for node in nodes for name in node.inputs if name not in made}
            part = Graph(inputs, tuple(nodes), {name: name for name in made if name in needed})
            parts.append(GraphPlanner(part, self._planners, needed - read))
            needed |= inputs.keys()
            read |= {name for node in nodes for name in node.inputs[: node.op.first_size_input]}
        return parts[::-1]

    def _find_homes(self) -> dict[str, tuple[Node, int]]:
        """The values that are made inside a Concat's blob, each with that node and its place among the inputs."""
        homes: dict[str, tuple[Node, int]] = {}
        placeable, shapes = set[str](), self.graph.shapes()
        for node in self.graph.nodes:
            joins = node.op == ops.Concat(1) and len(shapes[node.outputs[0]]) == 4
            for index, value in enumerate(node.inputs if joins else ()):
                if value in placeable and value not in homes:
                    homes[value] = node, index
            if node in self._planners or (joins and placeable.intersection(node.inputs)):
                placeable.update(node.outputs)
        return homes

    def __call__(self, plan: Plan, blobs: Blobs) -> Planned:
        shapes = self.graph.shapes({name: blob.shape for name, blob in blobs.items()})
        values, loaders = {name: size_only(shapes[name]) for name in blobs}, {}
        for name in blobs.keys() & self._read:
            values[name], loaders[name] = _input(plan, blobs[name], self._pads[name])
        # Concats' blobs that are being filled, and the values that follow from sizes and weights alone.
        begun: dict[str, Floats] = {}
        constant: set[str] = set()
        for node, spent in self._lifetimes:
            read = node.inputs[: node.op.first_size_input]
            inputs = [values[name] for name in read] + [size_only(shapes[name]) for name in node.inputs[len(read) :]]
            if node not in self._planners and constant.issuperset(read):
                constant.update(node.outputs)
                outputs = self._computation(node)(*inputs)
            elif not (outputs := self._views(node, inputs)):
                outputs = [self._place(plan, name, shapes, begun) for name in node.outputs]
                self._fill(plan, node, inputs, outputs)
            values.update(zip(node.outputs, outputs, strict=True))
            for name in node.outputs:
                begun.pop(name, None)
            for name in spent:
                del values[name]
            del inputs, outputs
        plan.margins.clear()
        wanted = self.graph.outputs.items()
        found = {blob: size_only(shapes[name]) if name in self.sizes else values[name] for blob, name in wanted}
        return Planned(plan, loaders, found)

    def _place(self, plan: Plan, value: str, shapes: Mapping[str, Shape], begun: dict[str, Floats]) -> Floats:
        if value not in self._homes:
            return begun[value] if value in begun else begun.setdefault(value, plan.arena.blob(shapes[value]))
        concat, index = self._homes[value]
        start = sum(shapes[name][1] for name in concat.inputs[:index])
        return self._place(plan, concat.outputs[0], shapes, begun)[:, start : start + shapes[value][1]]

    def _views(self, node: Node, inputs: Sequence[Floats]) -> Sequence[Floats]:
        """The outputs, if they are the first input's own memory seen in another way."""
        if not node.op.moves_only or not isinstance(node.op, _MAY_BE_VIEWS):
            return ()
        outputs = self._computation(node)(*inputs)
        return outputs if all(np.may_share_memory(each, inputs[0]) for each in outputs) else ()

    def _fill(self, plan: Plan, node: Node, inputs: Sequence[Floats], outputs: Sequence[Floats]) -> None:
        if not all(each.size for each in outputs):
            return
        if node in self._planners:
            self._planners[node](plan, *outputs, *inputs)
        elif node.op == ops.Concat(1) and outputs[0].ndim == 4:
            parts = np.split(outputs[0], np.cumsum([each.shape[1] for each in inputs[:-1]]), 1)
            for index, (name, x, part) in enumerate(zip(node.inputs, inputs, parts, strict=True)):
                for sample in range(len(x) if self._homes.get(name) != (node, index) else 0):
                    elementwise.copy(plan, part[sample].transpose(1, 2, 0), x[sample].transpose(1, 2, 0))
        else:
            plan.on_host(self._writer(node), *inputs, *outputs)


_MAY_BE_VIEWS = ops.Align | ops.Crop | ops.Reshape | ops.ReshapeLike | ops.Slice | ops.Split | ops.Transpose | ops.Trim


def _input(plan: Plan, given: Floats, pad: int) -> tuple[Floats, Callable[[Floats], None]]:
    """A place for an input, and its loader. It keeps its memory order, and has the zeros that a Conv will want."""
    if given.ndim != 4:
        place = plan.arena.empty(*given.shape)
        return place, partial(_load, plan.arena.detached(place), [])
    count, channels, rows, columns = given.shape
    shape = (count, channels, rows + 2 * pad, columns + 2 * pad)
    whole = plan.arena.empty(*shape) if is_planar(given) else plan.arena.blob(shape)
    place = whole[:, :, pad : pad + rows, pad : pad + columns]
    for inner, outer in zip(place.transpose(0, 2, 3, 1), whole.transpose(0, 2, 3, 1), strict=True) if pad else ():
        plan.margins[place_of(inner)] = outer
    rims = [whole[:, :, :pad], whole[:, :, -pad:], whole[..., :pad], whole[..., -pad:]] if pad else []
    return place, partial(_load, plan.arena.detached(place), list(map(plan.arena.detached, rims)))


def _load(place: Floats, rims: Sequence[Floats], given: Floats) -> None:
    for rim in rims:
        rim.fill(0)
    place[...] = given
