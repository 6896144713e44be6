"""A network, read once for everything that exporting or running some of its blobs needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from caffe_compat.net import Net
from caffe_compat.rewrites.axes import Freedom, find_freedom
from caffe_compat.rewrites.graph import Graph
from caffe_compat.rewrites.lifting import lift
from caffe_compat.rewrites.locality import Locality, find_locality
from caffe_compat.schema.messages import pb
from caffe_compat.schema.signature import Signature, placements_of
from caffe_compat.schema.usage import stated_model_info


@dataclass(frozen=True)
class Analysis:
    # Not yet rewritten.
    graph: Graph
    freedom: Freedom
    signature: Signature
    locality: Locality | None


def analyse(net: Net, outputs: Sequence[str], fixed: Collection[str] = ()) -> Analysis:
    """The inputs named in `fixed` keep their declared shapes."""
    graph = lift(net, list(dict.fromkeys(outputs)))
    freedom = find_freedom(graph, fixed)
    outline = pb.NetParameter(name=net.definition.proto.name, model_info=stated_model_info(net.definition, net.inputs))
    for step in net.steps:
        spec = step.layer.spec
        layer = outline.layer.add(name=spec.name, type=spec.type, bottom=spec.bottom, top=spec.top)
        if spec.HasField("transform_param"):
            layer.transform_param.CopyFrom(spec.transform_param)
    shapes = {blob: freedom.trials[0][value] for blob, value in graph.outputs.items()}
    placements = placements_of(shapes, net.alignment)
    signature = Signature(graph.inputs, shapes, freedom.free_axes, net.definition.dialect, outline, placements)
    any_size = all({2, 3} <= set(axes) for axes in freedom.free_axes.values())
    return Analysis(graph, freedom, signature, find_locality(graph) if any_size else None)
