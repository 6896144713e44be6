"""Which axes of its inputs a graph lets vary. Other sizes are tried against the operations' shapes."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.graph import Graph
from caffe_compat.schema.shapes import Shape

Shapes = dict[str, Shape]
# Axes of inputs, as (input, axis), that can only change together.
Group = tuple[tuple[str, int], ...]

# Small pictures, for checks. Odd sizes come first; many networks take only multiples of a power of two.
_SMALL_SIZES = ((37, 53), (50, 35), (64, 96), (96, 64), (131, 157), (128, 192), (192, 128))


@dataclass(frozen=True)
class FreeAxes:
    graph: Graph
    groups: tuple[Group, ...]
    # Every value's shape: as declared, and then at each other size that worked.
    trials: tuple[Shapes, ...]
    # Input shapes that differ from the declared ones on as many free axes as can be.
    other: Shapes

    @property
    def by_input(self) -> dict[str, tuple[int, ...]]:
        return {name: self.varying(name) for name in self.graph.inputs}

    def of(self, graph: Graph) -> FreeAxes:
        """The same for an optimised form of the graph, whose values have other names."""

        def fitted(shapes: Shapes) -> Shapes:
            """Built-in preprocessing may change an input's channels."""
            return {
                name: tuple(
                    size if axis in self.varying(name) else declared[axis] for axis, size in enumerate(shapes[name])
                )
                for name, declared in graph.inputs.items()
            }

        trials = filter(None, (_tried(graph, fitted(each)) for each in self.trials))
        other = fitted(self.other)
        return FreeAxes(graph, self.groups, tuple(trials), other if _tried(graph, other) else graph.inputs)

    def varying(self, value: str) -> tuple[int, ...]:
        sizes = zip(*(trial[value] for trial in self.trials), strict=True)
        return tuple(axis for axis, seen in enumerate(sizes) if len(set(seen)) > 1)

    def fixed_shape(self, value: str) -> tuple[int | None, ...]:
        """Each axis's size, or None if it varies."""
        varying = self.varying(value)
        shape = enumerate(self.trials[0][value])
        return tuple(None if axis in varying or value in self._data_dependent else size for axis, size in shape)

    def dimensions(self, value: str) -> list[int | str]:
        """Each axis's size, or a name if it varies. Axes that are always equal share the name."""
        rank = len(self.trials[0][value])
        if value in self._data_dependent:
            return [f"{value.partition('~')[0]}_D{axis}" for axis in range(rank)]
        return [self._dimension(value, axis) for axis in range(rank)]

    @cached_property
    def _data_dependent(self) -> set[str]:
        """The values whose sizes depend on what is in the picture, such as a list of detections."""
        found: set[str] = set()
        for node in self.graph.nodes:
            if node.op.sizes_vary or found.intersection(node.inputs):
                found.update(node.outputs)
        return found

    def _dimension(self, value: str, axis: int) -> int | str:
        def history(name: str, index: int) -> list[int]:
            return [trial[name][index] for trial in self.trials]

        sizes = history(value, axis)
        if len(set(sizes)) == 1:
            return sizes[0]
        inputs = ((name, index) for name, shape in self.graph.inputs.items() for index in range(len(shape)))
        name, index = next((each for each in inputs if history(*each) == sizes), (value, axis))
        letter = "NCHW"[index] if len(self.trials[0][name]) == 4 or index == 0 else f"D{index}"
        return letter if name == next(iter(self.graph.inputs)) else f"{name.partition('~')[0]}_{letter}"

    def picture_sized(self, size: tuple[int, int], batch: int = 1) -> Shapes:
        """Input shapes for a picture of that size, on the axes that are free. The graph may still refuse them."""
        shapes = self.graph.inputs
        for group in self.groups:
            name, axis = group[0]
            if axis == 0 or (axis >= 2 and len(shapes[name]) == 4):
                shapes = _with_size(shapes, group, size[axis - 2] if axis else batch)
        return shapes

    def takes(self, inputs: Shapes) -> bool:
        return _tried(self.graph, inputs) is not None

    def check_shapes(self, count: int = 2) -> list[Shapes]:
        """Different sets of input shapes that the graph takes, as small as may be; one if nothing is free."""
        found: list[Shapes] = []
        for shapes in self._candidates(found):
            if shapes not in found and self.takes(shapes):
                found.append(shapes)
                if len(found) == count:
                    break
        return found

    def _candidates(self, found: list[Shapes]) -> Iterator[Shapes]:
        for size in _SMALL_SIZES:
            yield self.picture_sized(size, batch=1 + len(found))
        for shapes in (self.graph.inputs, self.other):
            for group in self.groups:
                if group[0][1] == 0:
                    yield _with_size(shapes, group, 1 + len(found))
        yield from (self.graph.inputs, self.other)


def find_free_axes(graph: Graph, fixed: Collection[str] = ()) -> FreeAxes:
    """The inputs named in `fixed` keep their declared shapes."""
    declared = graph.inputs
    axes = [(name, axis) for name, shape in declared.items() if name not in fixed for axis in range(len(shape))]
    groups: list[Group] = []
    trials, other = [graph.shapes()], declared
    while axes:
        (name, axis), size = axes[0], declared[axes[0][0]][axes[0][1]]
        sizes = [each for each in dict.fromkeys((2 * size, size + 1, size - 1, size + 64, size + 1024)) if each > 0]
        options = []
        for group in _possible_groups(axes, declared):
            if worked := [found for each in sizes if (found := _tried(graph, _with_size(declared, group, each)))]:
                options.append((worked[0][name][axis] != 2 * size, len(group), group, worked))
        # A group that can double comes first: one axis alone may only have the slack that a stride leaves it.
        *_, group, worked = min(options, key=lambda option: option[:2], default=((axes[0],), []))
        axes = [each for each in axes if each not in group]
        if worked:
            groups.append(group)
            trials += worked
            changed = _with_size(other, group, worked[0][name][axis])
            other = changed if _tried(graph, changed) else other
    return FreeAxes(graph, tuple(groups), tuple(trials), other)


def _possible_groups(axes: list[tuple[str, int]], shapes: Shapes) -> Iterable[Group]:
    """The first axis alone, and with the same axis of the inputs of its size, of its rank, or of any kind."""
    name, axis = axes[0]
    fellows = [(each, at) for each, at in axes if at == axis]
    equal = [(each, at) for each, at in fellows if shapes[each][at] == shapes[name][axis]]
    alike = [(each, at) for each, at in fellows if len(shapes[each]) == len(shapes[name])]
    return dict.fromkeys(map(tuple, (axes[:1], equal, alike, fellows)))


def _with_size(shapes: Shapes, group: Group, size: int) -> Shapes:
    """The group's first axis gets `size`, and the others keep their proportion to it."""
    first, changed = shapes[group[0][0]][group[0][1]], dict(shapes)
    for name, axis in group:
        shape = shapes[name]
        changed[name] = (*shape[:axis], max(shape[axis] * size // max(first, 1), 1), *shape[axis + 1 :])
    return changed


def _tried(graph: Graph, inputs: Shapes) -> Shapes | None:
    try:
        return graph.shapes(inputs)
    except CaffeCompatError:
        return None
