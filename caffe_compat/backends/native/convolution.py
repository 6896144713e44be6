"""Which kernel a convolution takes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from caffe_compat.backends.native.channelwise import DepthwiseConvolution, Projection
from caffe_compat.backends.native.compiling import Target
from caffe_compat.backends.native.direct import DirectConvolution
from caffe_compat.backends.native.direct_pairs import DirectInPairs, suits_pairs
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.plan import Plan
from caffe_compat.backends.native.products import Ending
from caffe_compat.backends.native.winograd import WinogradConvolution
from caffe_compat.backends.native.winograd_forms import best_form
from caffe_compat.graph.ops import Conv
from caffe_compat.schema.geometry import POINT

Planner = Callable[..., None]

# Its kernel is unrolled.
_WIDEST_DEPTHWISE = 15
# Narrower groups are joined, with zeros between their filters, so that they fill a vector.
_FEWEST_OUTPUTS = 16
_MOST_PLANES_TO_INTERLEAVE = 6


def convolution(conv: Conv, ending: Ending, target: Target, pairs: bool) -> Planner:
    """A function of a plan, the result, the input and perhaps an addend, each (N, H, W, C).

    `pairs` allows int16 where it is quicker.
    """
    if conv.groups > 1:
        if conv.is_depthwise and max(conv.window.kernel) <= _WIDEST_DEPTHWISE:
            return DepthwiseConvolution(conv, ending, target)
        return _by_groups(conv, ending, target, pairs)
    if conv.window == POINT and conv.outputs == 1:
        return Projection(conv, ending, target)
    plain = DirectConvolution(conv, ending, target)
    direct = DirectInPairs(conv, ending, target, plain) if pairs and suits_pairs(conv) else plain
    form = best_form(conv)
    if form is None and (direct is plain or conv.window == POINT):
        return direct
    kernels = [direct, WinogradConvolution(conv, form, ending, target, pairs)] if form else [direct]

    def cheapest(plan: Plan, result: Floats, x: Floats, *addend: Floats) -> None:
        kernel = min(kernels, key=lambda each: each.cost(*result.shape[:3]))
        # Only the plain kernel reads planes as they lie, and many of them are slow to interleave.
        in_planes = x.strides[3] > 4 and x.shape[3] > _MOST_PLANES_TO_INTERLEAVE
        (plain if in_planes and kernel is direct else kernel)(plan, result, x, *addend)

    return cheapest


def _by_groups(conv: Conv, ending: Ending, target: Target, pairs: bool) -> Planner:
    outputs, (inputs, *kernel) = conv.outputs // conv.groups, conv.weight.shape[1:]
    divisors = (count for count in range(1, conv.groups) if conv.groups % count == 0)
    joined = next((count for count in divisors if count * outputs >= _FEWEST_OUTPUTS), conv.groups)
    weights = np.zeros((conv.groups // joined, joined, outputs, joined, inputs, *kernel), np.float32)
    for member in range(joined):
        weights[:, member, :, member] = conv.weight.reshape(-1, joined, outputs, inputs, *kernel)[:, member]
    outputs, inputs = joined * outputs, joined * inputs
    parts = [
        convolution(replace(conv, weight=weight, bias=bias, groups=1), ending, target, pairs)
        for weight, bias in zip(
            weights.reshape(-1, outputs, inputs, *kernel), conv.bias.reshape(-1, outputs), strict=True
        )
    ]

    def each_group(plan: Plan, result: Floats, x: Floats, *addend: Floats) -> None:
        x = plan.channels_last(x)
        for index, part in enumerate(parts):
            reads, writes = (np.s_[..., index * count : (index + 1) * count] for count in (inputs, outputs))
            part(plan, result[writes], x[reads], *(each[writes] for each in addend))

    return each_group
