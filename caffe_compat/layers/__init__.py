"""The layers, one family a file. Importing a family registers its types."""

from caffe_compat.layers import activations, boundary_losses, combining, convolution, cropping, pooling, sources
from caffe_compat.layers.base import Layer
from caffe_compat.layers.registry import register_layer

__all__ = ["Layer", "register_layer"]

FAMILIES = (activations, boundary_losses, combining, convolution, cropping, pooling, sources)
