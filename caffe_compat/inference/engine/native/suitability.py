"""Which graphs the kernels can run, and which gain from them."""

import math
import platform
import sys

from caffe_compat.inference.engine.devices import processor_features
from caffe_compat.rewrites import ops
from caffe_compat.rewrites.graph import Graph

# With fewer channels the transforms cost more than the multiplications that they save.
_FEWEST_CHANNELS = 12


def suits_winograd(conv: ops.Conv) -> bool:
    window = conv.window
    plain = (window.kernel, window.stride, window.dilation, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
    return plain and min(conv.weight.shape[:2]) >= _FEWEST_CHANNELS


def winograd_share(graph: Graph) -> float:
    """The share of the convolutions' multiplications that Winograd's form applies to."""
    shapes, costs = graph.shapes(), {True: 0, False: 1}
    for node in graph.nodes:
        if isinstance(node.op, ops.Conv):
            costs[suits_winograd(node.op)] += node.op.weight.size * math.prod(shapes[node.outputs[0]][2:])
    return costs[True] / sum(costs.values())


def obstacle(graph: Graph) -> str | None:
    """Why the graph cannot run here, if it cannot."""
    return "not yet"
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not {"avx2", "fma"} <= processor_features():
        return "it needs Linux on an x86-64 processor with AVX2"
    for node in graph.nodes:
        if isinstance(node.op, ops.Opaque | ops.Deconv) or getattr(node.op, "groups", 1) > 1:
            return f"it has no kernel for {node.origin}"
    return None
