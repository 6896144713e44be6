"""Operations wired together. Unlike a blob, which a layer may overwrite, each value is made exactly once."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.ops import Op, Opaque
from caffe_compat.schema.shapes import Shape


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # The layer that it came from, as errors name it.
    origin: str


@dataclass(frozen=True, eq=False)
class Graph:
    # With their declared shapes.
    inputs: dict[str, Shape]
    # Each after those that it reads.
    nodes: tuple[Node, ...]
    # The value of each blob that was asked for.
    outputs: dict[str, str]

    def shapes(self, inputs: Mapping[str, Shape] | None = None) -> dict[str, Shape]:
        """Every value's shape, by default at the declared input shapes."""
        shapes = {**self.inputs, **(inputs or {})}
        for node in self.nodes:
            try:
                shapes.update(zip(node.outputs, node.op.shapes(*map(shapes.__getitem__, node.inputs)), strict=True))
            except CaffeCompatError as error:
                raise CaffeCompatError(f"{node.origin}: {error}") from error
        return shapes

    @property
    def opaque(self) -> list[tuple[Node, Any]]:
        """The nodes that are still layers, each with its layer."""
        return [(node, node.op.layer) for node in self.nodes if isinstance(node.op, Opaque)]

    @property
    def is_discontinuous(self) -> bool:
        return any(node.op.discontinuous for node in self.nodes)

    def with_arrays(self, convert: Callable[[Any], Any]) -> Graph:
        """With each array of weights converted."""
        return replace(self, nodes=tuple(replace(node, op=node.op.with_arrays(convert)) for node in self.nodes))

    def uses(self) -> Counter[str]:
        """How often each value is read, by nodes or as an output."""
        return Counter([*(name for node in self.nodes for name in node.inputs), *self.outputs.values()])

    def lifetimes(self) -> Iterator[tuple[Node, list[str]]]:
        """Each node with the values that nothing needs after it."""
        uses = self.uses()
        for node in self.nodes:
            uses.subtract(node.inputs)
            yield node, [name for name in {*node.inputs, *node.outputs} if not uses[name]]

    def pruned(self) -> Graph:
        """Without the nodes that no output depends on."""
        needed, kept = set(self.outputs.values()), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        return replace(self, nodes=tuple(reversed(kept)))

    def rewritten(self, rule: Callable[[Node, Editor], str | None]) -> Graph:
        """Offer each node to `rule`, in order. It may add nodes and return a value to stand in for the node's output.

        Nodes that this leaves without a reader are dropped.
        """
        editor = Editor(self)
        for node in self.nodes:
            editor.offer(node, rule)
        outputs = {blob: editor.current(value) for blob, value in self.outputs.items()}
        return Graph(self.inputs, tuple(editor.nodes), outputs).pruned()


class Editor:
    """A graph under construction, as a rule sees it."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: list[Node] = []
        self.shapes = graph.shapes()
        self._uses = graph.uses()
        self._makers: dict[str, Node] = {}
        self._stand_ins: dict[str, str] = {}
        self._offered: Node
        # What the rule has added for the node on offer. Older values keep their count: it takes over their uses.
        self._added: set[str] = set()

    def current(self, value: str) -> str:
        return self._stand_ins.get(value, value)

    def offer(self, node: Node, rule: Callable[[Node, Editor], str | None]) -> None:
        self._offered = node = replace(node, inputs=tuple(map(self.current, node.inputs)))
        self._added.clear()
        stand_in = rule(node, self)
        if stand_in is None:
            self._append(node)
        else:
            self._stand_ins[node.outputs[0]] = stand_in
            self._uses[stand_in] += self._uses[node.outputs[0]] - node.inputs.count(stand_in)

    def add(self, op: Op, *inputs: str) -> str:
        """Append a node, and give its output."""
        name = f"{self._offered.outputs[0].partition('~')[0]}~{len(self.nodes)}"
        while name in self.shapes:
            name += "'"
        (self.shapes[name],) = op.shapes(*(self.shapes[value] for value in inputs))
        self._append(Node(op, inputs, (name,), self._offered.origin))
        self._uses.update(value for value in inputs if value in self._added)
        self._added.add(name)
        return name

    def maker(self, value: str) -> Node | None:
        return self._makers.get(value)

    def sole_maker(self, value: str) -> Node | None:
        """The node that makes `value`, if the value has just one use, so that its reader may absorb the node."""
        return self._makers.get(value) if self._uses[value] == 1 else None

    def _append(self, node: Node) -> None:
        self.nodes.append(node)
        self._makers |= dict.fromkeys(node.outputs, node)


class Program:
    """A graph with a function for each node, which a back end has made. Values are freed as soon as they are spent."""

    def __init__(self, graph: Graph, function_for: Callable[[Node], Callable[..., Any]]) -> None:
        self._outputs = graph.outputs
        self._steps = [(function_for(node), node.inputs, node.outputs, spent) for node, spent in graph.lifetimes()]

    def __call__[Value](self, inputs: Mapping[str, Value]) -> dict[str, Value]:
        values: dict[str, Value] = dict(inputs)
        for function, reads, makes, spent in self._steps:
            made = function(*[values[name] for name in reads])
            values.update(zip(makes, made if isinstance(made, Sequence) else [made], strict=True))
            for name in spent:
                del values[name]
        return {blob: values[name] for blob, name in self._outputs.items()}
