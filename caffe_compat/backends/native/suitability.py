"""Which graphs the kernels can run, and which gain from them."""

import platform
import sys

from llvmlite import binding

from caffe_compat.backends.devices import processor_features
from caffe_compat.graph import ops
from caffe_compat.graph.graph import Graph
from caffe_compat.schema.geometry import POINT
from caffe_compat.schema.shapes import Shape

# With fewer input channels the transforms cost more than the multiplications that they save.
_FEWEST_CHANNELS = 12
# With more, a task would not fit in scratch memory.
_MOST_CHANNELS = 2048
# Its kernel is unrolled.
_WIDEST_DEPTHWISE = 15
# Its scores must fit in scratch memory.
_WIDEST_WINDOW = 128


def suits_winograd(conv: ops.Conv) -> bool:
    window = conv.window
    plain = (window.kernel, window.stride, window.dilation, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
    return plain and _FEWEST_CHANNELS <= conv.weight.shape[1] <= _MOST_CHANNELS


def suits_pointwise_pairs(conv: ops.Conv) -> bool:
    """A narrow layer gains less than converting its input costs."""
    outputs, channels = conv.weight.shape[:2]
    return conv.window == POINT and channels % 2 == 0 and min(outputs, channels) >= 24 and channels <= _MOST_CHANNELS


def winograd_share(graph: Graph) -> float:
    """The share of the convolutions' multiplications that Winograd's form applies to."""
    shapes, costs = graph.shapes(), {True: 0, False: 1}
    for node in graph.nodes:
        if isinstance(node.op, ops.Conv):
            costs[suits_winograd(node.op)] += node.op.cost([], [shapes[node.outputs[0]]])
    return costs[True] / sum(costs.values())


def machine_obstacle() -> str | None:
    """Why no graph can run here, if none can."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not {"avx2", "fma"} <= processor_features():
        return "it needs Linux on an x86-64 processor with AVX2"
    try:
        binding.check_jit_execution()
    except OSError:
        return "this system does not let programs run code that they compile"
    return None


def obstacle(graph: Graph) -> str | None:
    """Why the graph cannot run here, if it cannot."""
    if found := machine_obstacle():
        return found
    shapes = graph.shapes()
    for node in graph.nodes:
        if not _has_kernel(node.op, shapes[node.outputs[0]]):
            return f"it has no kernel for {node.origin}"
    return None


def _has_kernel(op: ops.Op, output: Shape) -> bool:
    match op:
        case ops.Conv():
            return op.groups == 1 or (
                op.weight.shape[:2] == (op.groups, 1) and max(op.window.kernel) <= _WIDEST_DEPTHWISE
            )
        case ops.Attention():
            return op.window <= _WIDEST_WINDOW and output[1] // op.heads % 16 == 0
        case ops.Unpool():
            return op.window is not None
    return not isinstance(op, ops.Opaque | ops.Deconv | ops.LRN | ops.Resize)
