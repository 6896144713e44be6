"""The operations, one family a file. Blobs are (N, C, H, W) wherever an operation has rows and columns."""

from caffe_compat.graph.ops.attention import Attention, Gelu, LayerNorm
from caffe_compat.graph.ops.base import Array, Op, Opaque, per_channel
from caffe_compat.graph.ops.centring import CentredCrop
from caffe_compat.graph.ops.convolution import Conv, Deconv, Dense
from caffe_compat.graph.ops.cutting import Crop, MirrorEdges, Pad, RepeatLines, Slice, Split, Trim
from caffe_compat.graph.ops.detection import NonMaxSuppression
from caffe_compat.graph.ops.elementwise import (
    Affine,
    Arithmetic,
    Clip,
    Combine,
    Function,
    Power,
    PRelu,
    Relu,
    Sigmoid,
    Step,
)
from caffe_compat.graph.ops.functions import Rounding, Trigonometric
from caffe_compat.graph.ops.ordering import ReshapeLike, Reverse, Take
from caffe_compat.graph.ops.pooling import Pool, PoolWithIndices, Unpool
from caffe_compat.graph.ops.products import MatMul
from caffe_compat.graph.ops.recurrence import LSTM
from caffe_compat.graph.ops.reduction import LRN, ArgMax, Reduce, Softmax
from caffe_compat.graph.ops.regions import RegionMax
from caffe_compat.graph.ops.resizing import DepthToSpace, Resize, SizeRule, Upsample
from caffe_compat.graph.ops.shaping import Align, Concat, Constant, Length, Range, Reshape, Tile, Transpose
