"""A graph in stages. Most of it runs a sample at a time, so that blobs stay in the cache, and follows a plan."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from caffe_compat.backends.native import numpy_ops
from caffe_compat.backends.native.convolution import Planner
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.planned_stage import PlannedStage
from caffe_compat.backends.native.planning import GraphPlanner
from caffe_compat.backends.native.sample_stage import SampleStage
from caffe_compat.backends.native.thread_pool import ThreadPool
from caffe_compat.errors import located
from caffe_compat.graph import ops
from caffe_compat.graph.graph import Graph, Node, Program
from caffe_compat.schema.signature import Blobs

Stage = Callable[[Blobs, ThreadPool], Blobs]

# With more weights, a Dense takes longer to read them than to use them, unless a whole batch shares the reading.
_LARGE_DENSE = 1 << 18


def stages_of(graph: Graph, planners: Mapping[Node, Planner]) -> list[tuple[Sequence[str], Stage]]:
    """Each stage with the values that it reads. It gives those that later stages read, and the graph's outputs.

    Level 0 treats samples apart, and the odd levels a whole batch. The other even levels are for what cannot be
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

    stages: list[tuple[Sequence[str], Stage]] = []
    parts = GraphPlanner(graph, planners, set()).split([nodes[level] for level in sorted(nodes)])
    for level, part in zip(sorted(nodes), parts, strict=True):
        stage = SampleStage(part) if level == 0 else PlannedStage(part) if level % 2 else _unplanned(part.graph)
        stages.append((list(part.graph.inputs), stage))
    return stages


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
