"""From a network with its weights to a graph, and to everything that exporting or running that graph needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from caffe_compat.graph import ops
from caffe_compat.graph.free_axes import FreeAxes, find_free_axes
from caffe_compat.graph.graph import Graph, Node
from caffe_compat.graph.locality import Locality, find_locality
from caffe_compat.graph.symbols import Symbol, calls_between
from caffe_compat.net import Net
from caffe_compat.schema.messages import describe, pb
from caffe_compat.schema.signature import Signature, placements_of
from caffe_compat.schema.usage import stated_model_info


@torch.no_grad()
def lower(net: Net, outputs: Sequence[str]) -> Graph:
    """What `outputs` need of the network. The graph shares the network's weights, and never changes them."""
    inputs = {name: net.inputs[name] for name in net.inputs_for(outputs)}
    blobs = {name: Symbol(shape) for name, shape in inputs.items()}
    values: dict[object, tuple[str, ...]] = {symbol: (name,) for name, symbol in blobs.items()}
    nodes: list[Node] = []

    def value_of(symbol: Symbol) -> str:
        return values[symbol.call or symbol][symbol.index]

    for step in (step for step, _ in net.plan(outputs) if not step.is_input):
        bottoms = [blobs[name] for name in step.bottoms]
        tops = step.layer.symbolic(*bottoms)
        for call in calls_between(bottoms, tops):
            names = [f"{step.tops[0]}~{len(nodes)}.{index}" for index in range(len(call.outputs))]
            values[call] = tuple(f"{name}'" if name in inputs else name for name in names)
            reads = tuple(map(value_of, call.inputs))
            nodes.append(Node(call.op.with_arrays(_as_array), reads, values[call], describe(step.layer.spec)))
        blobs.update(zip(step.tops, tops, strict=True))
    return Graph(inputs, tuple(nodes), {name: value_of(blobs[name]) for name in outputs}).pruned()


def _as_array(weights: ops.Array) -> ops.Array:
    return weights.detach().float().cpu().numpy() if isinstance(weights, torch.Tensor) else np.asarray(weights)


@dataclass(frozen=True)
class Lowered:
    # Before any pass.
    graph: Graph
    free_axes: FreeAxes
    signature: Signature
    locality: Locality | None


def analyse(net: Net, outputs: Sequence[str], fixed: Collection[str] = ()) -> Lowered:
    """The inputs named in `fixed` keep their declared shapes."""
    graph = lower(net, list(dict.fromkeys(outputs)))
    free = find_free_axes(graph, fixed)
    outline = pb.NetParameter(name=net.definition.proto.name, model_info=stated_model_info(net.definition, net.inputs))
    # A loss that could not be built still tells that its bottom holds logits.
    for spec in (*(spec for spec in net.left_out if spec.bottom), *(step.layer.spec for step in net.steps)):
        layer = outline.layer.add(name=spec.name, type=spec.type, bottom=spec.bottom, top=spec.top)
        if spec.HasField("transform_param"):
            layer.transform_param.CopyFrom(spec.transform_param)
    shapes = {blob: free.trials[0][value] for blob, value in graph.outputs.items()}
    placements = placements_of({blob: net.grids[blob] for blob in shapes})
    signature = Signature(graph.inputs, shapes, free.by_input, net.definition.dialect, outline, placements)
    any_size = all({2, 3} <= set(axes) for axes in free.by_input.values())
    return Lowered(graph, free, signature, find_locality(graph) if any_size else None)
