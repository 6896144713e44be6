"""The ONNX form of the layers that no operation covers, users' own included, from torch's exporter.

Tracing a whole network with free sizes is slow, because each stride nests the last one's expression for a size and
every layer must reason about the result. So only the opaque layers are traced, all in one call, and each gets inputs of
its own with fresh symbols.
"""

from collections.abc import Sequence

import onnx_ir as ir
import torch
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from onnxscript import optimizer
from torch import Tensor, nn

from caffe_compat.converters.onnx.session import NotExportable, quiet
from caffe_compat.graph.free_axes import FreeAxes
from caffe_compat.graph.graph import Node
from caffe_compat.layers.base import Layer
from caffe_compat.layers.torch_ops import as_tuple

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


class TracedLayers:
    """Moves the traced nodes into `graph`, where they wait to be connected, layer by layer and in order."""

    def __init__(self, opaque: Opaque, free_axes: FreeAxes, graph: ir.Graph) -> None:
        traced = _trace(opaque, free_axes, graph.opset_imports[""]).graph
        self._bottoms, self._tops = list(traced.inputs), list(traced.outputs)
        nodes, constants = list(traced), list(traced.initializers.values())
        for ends in (traced.inputs, traced.outputs, traced.initializers):
            ends.clear()
        traced.remove(nodes)
        values = [*constants, *(value for node in nodes for value in node.outputs)]
        named: list[ir.Node | ir.Value] = [*nodes, *values]
        for each in named:
            each.name = f"traced/{each.name}"
            each.metadata_props.clear()  # stack traces, with this machine's paths
        for value in values:
            value.shape = None  # their names for sizes are not the file's
        for constant in constants:
            graph.register_initializer(constant)
        graph.extend(nodes)
        graph.opset_imports.update(traced.opset_imports)

    def connect(self, bottoms: Sequence[ir.Value], tops: int) -> list[ir.Value]:
        """The next layer's tops, once it reads those bottoms."""
        given = dict(zip(self._bottoms, bottoms, strict=False))
        ir.convenience.replace_all_uses_with(list(given), bottoms)
        found = [given.get(top, top) for top in self._tops[:tops]]
        del self._bottoms[: len(bottoms)], self._tops[:tops]
        return found


def _trace(opaque: Opaque, free_axes: FreeAxes, opset: int) -> ir.Model:
    """A model whose inputs and outputs are those of all the nodes, in order."""
    for node, layer in opaque:
        if not layer.traceable:
            raise NotExportable(f"{node.origin} computes outside torch, so it has no ONNX form")
    try:
        model = _traced(opaque, free_axes, opset)
    except Exception as error:  # tracing runs the layer's own code, and then several libraries' passes
        if len(opaque) > 1:  # halve until the culprit raises
            for half in (opaque[: len(opaque) // 2], opaque[len(opaque) // 2 :]):
                _trace(half, free_axes, opset)
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = next((line for line in str(cause).splitlines() if line.strip()), type(cause).__name__)
        hint = " If it cannot take free sizes, fix them with --shape" if free_axes.groups else ""
        raise NotExportable(f"{opaque[0][0].origin} cannot be exported: {reason[:200].rstrip('.')}.{hint}") from error
    # Below its own opset the exporter tries to convert, and keeps what it had if that fails.
    reached = model.opset_imports[""]
    if reached != opset:
        raise NotExportable(f"{opaque[0][0].origin} or a later layer cannot be written in opset {opset}; try {reached}")
    return model


def _traced(opaque: Opaque, free_axes: FreeAxes, opset: int) -> ir.Model:
    shapes = free_axes.graph.shapes(free_axes.other)
    bottoms = [value for node, _ in opaque for value in node.inputs]
    module = _SideBySide(opaque)
    device = next((tensor.device for tensor in module.state_dict().values()), None)
    examples = [torch.empty(shapes[value], device=device) for value in bottoms]
    free = [dict.fromkeys(free_axes.varying(value), torch.export.Dim.DYNAMIC) for value in bottoms]
    with quiet(), torch.no_grad():
        # The exporter needs at least one input, so there is a spare one. Its own optimising drops `x + 1e-12`.
        arguments, axes = ([*examples, torch.empty(1)],), ([*free, {}],)
        program = torch.onnx.export(
            module, arguments, dynamo=True, dynamic_shapes=axes, opset_version=opset, optimize=False, verbose=False
        )
        assert program is not None
        for simplify in (optimizer.inline, optimizer.fold_constants, optimizer.remove_unused_nodes):
            simplify(program.model)
    # OpenCV reads a Constant node only if it holds a tensor.
    return LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(program.model).model
