"""The layer that OpenCV scripts for HED put in place of Crop."""

from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply


@built_in("CentredCrop")
class CentredCrop(GraphLayer):
    """The middle of the first bottom, at the height and width of the second, as in OpenCV's HED script."""

    bottoms = (2, 2)

    def forward(self, x: Value, reference: Value) -> Value:
        return apply(ops.CentredCrop(), x, reference)
