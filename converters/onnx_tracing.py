"""The ONNX form of the layers that no operation covers, users' own included, from torch's exporter.

Tracing a whole network with free sizes is slow, because each stride nests the last one's expression for a size and
every layer must reason about the result. So only the opaque layers are traced, all in one call, and each gets inputs of
its own with fresh symbols.
"""

from collections.abc import Sequence

import onnx
import torch
from onnxscript import optimizer
from torch import Tensor, nn

from caffe_compat.converters.onnx_session import NotExportable, quiet
from caffe_compat.layers.base import Layer, as_tuple
from caffe_compat.rewrites.axes import Freedom
from caffe_compat.rewrites.graph import Node
from caffe_compat.rewrites.lifting import is_traceable

Opaque = Sequence[tuple[Node, Layer]]


class _SideBySide(nn.Module):
    def __init__(self, opaque: Opaque) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer for _, layer in opaque)
        self.counts = [len(node.inputs) for node, _ in opaque]
        self.training = False

    def forward(self, bottoms: list[Tensor]) -> list[Tensor]:
        waiting, tops = iter(bottoms), []
        for layer, count in zip(self.layers, self.counts, strict=True):
            tops += [top.float() for top in as_tuple(layer(*[next(waiting) for _ in range(count)]))]
        return tops


def trace(opaque: Opaque, freedom: Freedom, opset: int) -> onnx.ModelProto:
    """A model whose inputs and outputs are those of all the nodes, in order."""
    for node, layer in opaque:
        if not is_traceable(layer):
            raise NotExportable(f"{node.origin} computes outside torch, so it has no ONNX form")
    try:
        model = _traced(opaque, freedom, opset)
    except Exception as error:  # tracing runs the layer's own code, and then several libraries' passes
        if len(opaque) > 1:  # halve until the culprit raises
            for half in (opaque[: len(opaque) // 2], opaque[len(opaque) // 2 :]):
                trace(half, freedom, opset)
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = next((line for line in str(cause).splitlines() if line.strip()), type(cause).__name__)
        hint = " If it cannot take free sizes, fix them with --shape" if freedom.groups else ""
        raise NotExportable(f"{opaque[0][0].origin} cannot be exported: {reason[:200].rstrip('.')}.{hint}") from error
    # Below its own opset the exporter tries to convert, and keeps what it had if that fails.
    reached = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if reached != opset:
        raise NotExportable(f"{opaque[0][0].origin} or a later layer cannot be written in opset {opset}; try {reached}")
    return model


def _traced(opaque: Opaque, freedom: Freedom, opset: int) -> onnx.ModelProto:
    shapes = freedom.graph.shapes(freedom.other)
    bottoms = [value for node, _ in opaque for value in node.inputs]
    module = _SideBySide(opaque)
    device = next((tensor.device for tensor in module.state_dict().values()), None)
    examples = [torch.empty(shapes[value], device=device) for value in bottoms]
    free = [dict.fromkeys(freedom.varying(value), torch.export.Dim.DYNAMIC) for value in bottoms]
    with quiet(), torch.no_grad():
        # The exporter needs at least one input, so there is a spare one. Its own optimising drops `x + 1e-12`.
        arguments, axes = ([*examples, torch.empty(1)],), ([*free, {}],)
        program = torch.onnx.export(
            module, arguments, dynamo=True, dynamic_shapes=axes, opset_version=opset, optimize=False, verbose=False
        )
        assert program is not None
        for simplify in (optimizer.inline, optimizer.fold_constants, optimizer.remove_unused_nodes):
            simplify(program.model)
    model: onnx.ModelProto = program.model_proto
    for entry in (*model.graph.node, *model.graph.initializer):
        entry.ClearField("metadata_props")  # stack traces, with this machine's paths
    return model
