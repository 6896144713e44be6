"""Which operations have a kernel."""

import math
from functools import partial

import numpy as np

from caffe_compat.backends.native import attention, elementwise, sampling
from caffe_compat.backends.native.compiling import Target
from caffe_compat.backends.native.convolution import Planner, convolution
from caffe_compat.backends.native.fusing import ActivatedConv, Elementwise, Separable, SubpixelsToSpace
from caffe_compat.backends.native.layer_norm import layer_norm
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.plan import Plan
from caffe_compat.backends.native.products import Ending
from caffe_compat.backends.native.separable import SeparableConvolution
from caffe_compat.backends.native.softmax import softmax
from caffe_compat.graph import ops
from caffe_compat.graph.graph import Node
from caffe_compat.schema.shapes import Shape

# Its sum is unrolled.
_WIDEST_NORM = 15
# Whole vectors, and within scratch memory.
_HEAD_DEPTHS = range(16, 2049, 16)


def planner(node: Node, output: Shape, target: Target, pairs: bool) -> Planner | None:
    """A function of a plan, the node's outputs and its inputs that adds its kernels. None if it has none."""
    if isinstance(op := node.op, ops.Dense):
        return partial(_dense, op, convolution(ops.Conv(op.weight[:, :, None, None], op.bias), Ending(), target, pairs))
    adds = len(node.inputs) > 1
    if isinstance(op, ActivatedConv):
        return partial(_channels_last, convolution(op, Ending(adds, op.activation), target, pairs))
    if isinstance(op, Separable):
        return partial(_channels_last, SeparableConvolution(op, adds, target, pairs))
    if isinstance(op, ops.Softmax) and len(output) == op.axis + 1 <= 3:
        return _softmax_of_rows
    on_pictures = _for_pictures(op, output, pairs) if len(output) == 4 else None
    return on_pictures and partial(_each_picture, on_pictures)


def _for_pictures(op: ops.Op, output: Shape, pairs: bool) -> Planner | None:
    match op:
        case Elementwise():
            return partial(elementwise.elementwise, op)
        case SubpixelsToSpace(factor):
            return partial(elementwise.depth_to_space, factor)
        case ops.LRN() if op.beta in (0.5, 0.75) and op.size <= _WIDEST_NORM:
            return partial(elementwise.local_response_norm, op)
        case ops.Pool():
            return partial(sampling.pool, op)
        case ops.PoolWithIndices():
            return partial(sampling.pool_with_indices, op)
        case ops.Unpool() if op.window:
            return partial(sampling.unpool, op.window)
        case ops.Upsample():
            return partial(sampling.upsample, op)
        case ops.Resize():
            return partial(sampling.resize, op)
        case ops.Softmax(1):
            return softmax
        case ops.LayerNorm():
            return partial(layer_norm, op)
        case ops.Attention() if output[1] // op.heads in _HEAD_DEPTHS:
            return partial(attention.attend, op, pairs)
    return None


def _channels_last(kernel: Planner, plan: Plan, *blobs: Floats) -> None:
    kernel(plan, *(blob.transpose(0, 2, 3, 1) for blob in blobs))


def _each_picture(kernel: Planner, plan: Plan, *blobs: Floats) -> None:
    for sample in range(len(blobs[0])):
        # A blob that gives only its size may have fewer samples.
        kernel(plan, *(blob[sample % len(blob)].transpose(1, 2, 0) for blob in blobs))


def _softmax_of_rows(plan: Plan, result: Floats, x: Floats) -> None:
    softmax(plan, *(blob[(None,) * (3 - blob.ndim)] for blob in (result, x)))


def _dense(op: ops.Dense, kernel: Planner, plan: Plan, result: Floats, x: Floats) -> None:
    """Each row is a pixel of one picture."""
    rows = math.prod(x.shape[: op.axis])
    if not x.flags.c_contiguous:
        plan.on_host(np.copyto, flat := plan.arena.empty(*x.shape), x)
        x = flat
    target = result if result.flags.c_contiguous else plan.arena.empty(*result.shape)
    kernel(plan, target.reshape(1, 1, rows, -1), x.reshape(1, 1, rows, -1))
    if target is not result:
        plan.on_host(np.copyto, result, target)
