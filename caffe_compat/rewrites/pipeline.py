"""The exact rewrites, in the order in which each prepares for the next."""

from caffe_compat.rewrites.affine import fold_affine
from caffe_compat.rewrites.bilinear import enlarge_bilinear
from caffe_compat.rewrites.fusion import fuse_into_convolutions
from caffe_compat.rewrites.graph import Graph
from caffe_compat.rewrites.margins import narrow_margins
from caffe_compat.rewrites.references import crop_like_earlier
from caffe_compat.rewrites.side_outputs import merge_side_outputs
from caffe_compat.rewrites.subpixel import convolve_subpixels
from caffe_compat.rewrites.trims import merge_trims

REWRITES = (
    enlarge_bilinear,
    fold_affine,
    merge_side_outputs,
    fold_affine,
    convolve_subpixels,
    merge_trims,
    crop_like_earlier,
    fuse_into_convolutions,
)


def optimised(graph: Graph, portable: bool = False) -> Graph:
    """A `portable` graph keeps its margins: ONNX has no cheap way to put them back."""
    for rewrite in REWRITES:
        graph = rewrite(graph)
    return graph if portable else narrow_margins(graph)
