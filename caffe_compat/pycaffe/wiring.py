"""A network's layers and blobs as Caffe lists them: with a Split layer wherever a top has several readers."""

from collections import defaultdict
from dataclasses import dataclass, field

from caffe_compat.net import Net, Step


@dataclass
class Node:
    """A layer. Without a `step` it is an added Split."""

    name: str
    type: str
    bottoms: list[str]
    tops: list[str]
    loss_weights: list[float]
    step: Step | None = None
    # Blobs that the prototxt does not list as bottoms, and of which the layer needs the shape.
    sizes: list[str] = field(default_factory=list)
    # Which bottoms get a gradient, and whether the layer has a backward pass at all.
    propagates: list[bool] = field(default_factory=list)
    has_backward: bool = False


def wire(net: Net) -> list[Node]:
    nodes = _with_splits(net.steps)
    _plan_backward(nodes, net.definition.proto.force_backward)
    return nodes


def _node(step: Step) -> Node:
    spec, bottoms = step.layer.spec, list(step.bottoms[: step.layer.listed_bottoms])
    sizes = list(step.bottoms[len(bottoms) :])
    return Node(spec.name, spec.type, bottoms, list(step.tops), list(step.loss_weights), step, sizes)


def _with_splits(steps: list[Step]) -> list[Node]:
    nodes = list(map(_node, steps))
    makers: dict[str, tuple[int, int]] = {}
    readers: defaultdict[tuple[int, int], list[tuple[Node, int]]] = defaultdict(list)
    for position, node in enumerate(nodes):
        for index, name in enumerate(node.bottoms):
            readers[makers[name]].append((node, index))
        makers |= {name: (position, index) for index, name in enumerate(node.tops)}
    listed = []
    for position, node in enumerate(nodes):
        listed.append(node)
        for index, top in enumerate(node.tops):
            weight = node.loss_weights[index]
            users = readers[position, index]
            if len(users) + bool(weight) < 2:
                continue
            name = f"{top}_{node.name}_{index}_split"
            tops = [f"{name}_{number}" for number in range(len(users) + bool(weight))]
            listed.append(Node(name, "Split", [top], tops, [weight] + [0.0] * (len(tops) - 1)))
            node.loss_weights[index] = 0.0
            for (reader, bottom), copy in zip(users, tops[bool(weight) :], strict=True):
                reader.bottoms[bottom] = copy
    return listed


def _plan_backward(nodes: list[Node], forced: bool) -> None:
    """As in Caffe, gradients flow only between what learns and a loss, unless the prototxt has `force_backward`."""
    learned: set[str] = set()
    for node in nodes:
        blocked = node.step.blocked if node.step else ()
        node.propagates = [(forced or name in learned) and i not in blocked for i, name in enumerate(node.bottoms)]
        learns = node.step is not None and any(x.requires_grad for x in node.step.layer.parameters())
        node.has_backward = learns or any(node.propagates)
        if node.has_backward:
            learned.update(node.tops)
    counted: set[str] = set()
    for node in [] if forced else reversed(nodes):
        node.has_backward &= any(node.loss_weights) or not counted.isdisjoint(node.tops)
        counted.difference_update(node.tops)
        if node.has_backward:
            counted.update(name for name, passes in zip(node.bottoms, node.propagates, strict=True) if passes)
