"""Exact graph-to-graph optimisations, one a file, in the order in which each prepares for the next."""

from caffe_compat.graph.graph import Graph
from caffe_compat.graph.passes.affine import fold_affine
from caffe_compat.graph.passes.bilinear import upsample_bilinear
from caffe_compat.graph.passes.fusion import fuse_into_convolutions
from caffe_compat.graph.passes.margins import narrow_margins
from caffe_compat.graph.passes.projections import merge_projections
from caffe_compat.graph.passes.references import crop_like_earlier
from caffe_compat.graph.passes.side_outputs import merge_side_outputs
from caffe_compat.graph.passes.subpixel import convolve_subpixels
from caffe_compat.graph.passes.trims import merge_trims

PASSES = (
    upsample_bilinear,
    fold_affine,
    merge_side_outputs,
    fold_affine,
    merge_projections,
    convolve_subpixels,
    merge_trims,
    crop_like_earlier,
    fuse_into_convolutions,
)


def optimised(graph: Graph, portable: bool = False) -> Graph:
    """A `portable` graph keeps its margins: ONNX has no cheap way to put them back."""
    for apply_pass in PASSES:
        graph = apply_pass(graph)
    return graph if portable else narrow_margins(graph)
