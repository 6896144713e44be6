"""A graph in stages. Most of it runs a sample at a time, so that blobs stay in the cache, and follows a plan."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from caffe_compat.backends.native import numpy_ops
from caffe_compat.backends.native.convolution import Planner
from caffe_compat.backends.native.memory import Arena, Floats, OutOfRoom, aligned
from caffe_compat.backends.native.plan import Plan, run_plans
from caffe_compat.backends.native.planning import GraphPlanner, Planned, is_planar, size_only
from caffe_compat.backends.native.thread_pool import ThreadPool
from caffe_compat.errors import located
from caffe_compat.graph import ops
from caffe_compat.graph.graph import Graph, Node, Program
from caffe_compat.schema.signature import Blobs

Stage = Callable[[Blobs, ThreadPool], Blobs]

_MOST_PLANS = 16
# In words. Memory is reserved in at least this size, and given back only if more is idle.
_LEAST_MEMORY = 16 << 20
# With more weights, a Dense takes longer to read them than to use them, unless a whole batch shares the reading.
_LARGE_DENSE = 1 << 18
# For samples that run side by side, in words.
_MOST_MEMORY_APART = 128 << 20


def stages_of(graph: Graph, planners: Mapping[Node, Planner]) -> list[tuple[Sequence[str], Stage]]:
    """Each stage with the values that it reads. It gives those that later stages read, and the graph's outputs.

    Level 0 takes samples one by one, and the odd levels a whole batch. The other even levels are for what cannot be
    planned, since the sizes of its results depend on values.
    """
    levels: dict[str, int] = defaultdict(int)
    nodes: dict[int, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        op, level = node.op, max((levels[name] for name in node.inputs), default=0)
        if op.sizes_vary or isinstance(op, ops.Opaque):
            level = max(level + level % 2, 2)
        elif level == 0:
            level = int(op.mixes_samples or (isinstance(op, ops.Dense) and op.weight.size > _LARGE_DENSE))
        elif node in planners or level == 1:
            level |= 1
        nodes[level].append(node)
        levels |= dict.fromkeys(node.outputs, level)

    shapes, stages = graph.shapes(), list[tuple[Sequence[str], Stage]]()
    needed, read = set(graph.outputs.values()), set(graph.outputs.values())
    for level, own in sorted(nodes.items(), reverse=True):
        made = [name for node in own for name in node.outputs]
        inputs = {name: shapes[name] for node in own for name in node.inputs if name not in made}
        part = Graph(inputs, tuple(own), {name: name for name in made if name in needed})
        if level and level % 2 == 0:
            stages.append((list(inputs), _unplanned(part)))
        else:
            stages.append((list(inputs), PlannedStage(GraphPlanner(part, planners, needed - read), level == 0)))
        needed |= inputs.keys()
        read |= {name for node in own for name in node.inputs[: node.op.first_size_input]}
    return stages[::-1]


def _unplanned(graph: Graph) -> Stage:
    def checked(node: Node) -> Callable[..., Sequence[Floats]]:
        compute = numpy_ops.computation(node)

        def function(*inputs: Floats) -> Sequence[Floats]:
            if not isinstance(node.op, ops.Opaque):
                with located(node.origin):
                    node.op.shapes(*(x.shape for x in inputs))
            return compute(*inputs)

        return function

    program = Program(graph, checked)
    return lambda blobs, _: program({name: np.asarray(blob, np.float32) for name, blob in blobs.items()})


@dataclass
class _Workspace:
    """Memory, and the plans that take turns in it."""

    memory: Floats = field(default_factory=lambda: aligned((_LEAST_MEMORY,), at_once=False))
    plans: dict[object, Planned] = field(default_factory=dict)
    used: int = 0


class PlannedStage:
    """Its results are valid until its next run."""

    def __init__(self, planner: GraphPlanner, splits_batch: bool) -> None:
        self._planner, self._splits_batch = planner, splits_batch
        self._workspaces: dict[int, _Workspace] = defaultdict(_Workspace)

    def __call__(self, blobs: Blobs, pool: ThreadPool) -> Blobs:
        batches = {blob.shape[:1] for blob in blobs.values()}
        if not self._splits_batch or len(batches) != 1 or (batch := batches.pop()) <= (1,):
            return self._run([blobs], pool)[0]
        samples = [{name: blob[n : n + 1] for name, blob in blobs.items()} for n in range(batch[0])]
        results: dict[str, Floats] = {}
        done = 0
        # With a sample each, threads need not wait for each other after every layer.
        size = self._planned(0, samples[0], pool, 1).plan.arena.used
        while done < len(samples):
            apart = len(samples) - done >= pool.threads and size * pool.threads <= _MOST_MEMORY_APART
            for found in self._run(samples[done : done + (pool.threads if apart else 1)], pool):
                for name, top in found.items():
                    is_size = name in self._planner.sizes
                    if not done:
                        shape = (len(samples), *top.shape[1:])
                        results[name] = size_only(shape) if is_size else np.empty_like(top, shape=shape)
                    if not is_size:
                        results[name][done] = top[0]
                done += 1
        return results

    def _run(self, samples: Sequence[Blobs], pool: ThreadPool) -> list[Blobs]:
        threads = pool.threads if len(samples) == 1 else 1
        planned = [self._planned(number, blobs, pool, threads) for number, blobs in enumerate(samples)]
        for each, blobs in zip(planned, samples, strict=True):
            for name, load in each.loaders.items():
                load(blobs[name])
        run_plans([each.plan for each in planned], pool)
        return [each.outputs for each in planned]

    def _planned(self, number: int, blobs: Blobs, pool: ThreadPool, threads: int) -> Planned:
        space, key = self._workspaces[number], (threads, *((blob.shape, is_planar(blob)) for blob in blobs.values()))
        while key not in space.plans:
            arena = Arena(space.memory)
            try:
                planned = self._planner(Plan(pool.target, threads, arena), blobs)
            except OutOfRoom as wanted:
                space = self._workspaces[number] = _Workspace(aligned((self._room(blobs, *wanted.args),), False))
                continue
            if space.used > 4 * arena.used + _LEAST_MEMORY:
                space = self._workspaces[number] = _Workspace()
                continue
            if len(space.plans) == _MOST_PLANS:
                del space.plans[next(iter(space.plans))]
            space.plans[key], space.used = planned, max(space.used, arena.used)
        return space.plans[key]

    def _room(self, blobs: Blobs, least: int) -> int:
        """A guess that is mostly enough. What is reserved but not used costs nothing."""
        shapes = self._planner.graph.shapes({name: blob.shape for name, blob in blobs.items()})
        return max(2 * least, 4 * max(map(math.prod, shapes.values())))
