"""Running a graph beside the layers that it came from."""

from functools import partial

import torch

from caffe_compat.graph import ops
from caffe_compat.graph.graph import Program
from caffe_compat.layers.torch_ops import apply
from caffe_compat.lowering import lower
from tests.networks import (
    assert_same,
    built,
    data,
    layer_by_layer,
    noise,
)

INPUT = data(1, 4, 12, 14)


def rewritten(net, *rewrites, outputs=None, sizes=((12, 14), (7, 9))):
    """The graph after the rewrites, once it has been shown to compute what the layers do."""
    net = built(net) if isinstance(net, str) else net
    graph = lower(net, outputs or net.outputs)
    for rewrite in rewrites:
        graph = rewrite(graph)
    program = Program(graph.with_arrays(torch.tensor), lambda node: partial(_run, node.op))
    for size in sizes:
        blob = noise(2, net.inputs["data"][1], *size)
        found = {name: top.detach().numpy() for name, top in program({"data": torch.tensor(blob)}).items()}
        assert_same(found, layer_by_layer(net, {"data": blob}, outputs), 1e-5)
        shapes = graph.shapes({"data": blob.shape})
        assert [shapes[value] for value in graph.outputs.values()] == [top.shape for top in found.values()]
    return graph


def _run(op, *inputs):
    return op.layer(*inputs) if isinstance(op, ops.Opaque) else apply(op, *inputs)


def kinds(graph):
    return " ".join(type(node.op).__name__ for node in graph.nodes)
