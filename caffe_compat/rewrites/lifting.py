"""From a network with its weights to a graph. A layer with a setting that no operation covers stays opaque."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Source, as_tuple
from caffe_compat.layers.pooling import Pooling
from caffe_compat.net import Net, Step
from caffe_compat.rewrites import ops
from caffe_compat.rewrites.graph import Graph, Node
from caffe_compat.rewrites.ops import Floats, Sliding
from caffe_compat.schema.geometry import read_window
from caffe_compat.schema.messages import describe, enum_name
from caffe_compat.schema.signature import Shape

# Adds a node that reads the given values, and gives its output.
Add = Callable[..., str]
# Gives the value of each top, or None before adding anything.
Lifter = Callable[[Step, list[str], Add], list[str] | None]


def lift(net: Net, outputs: Sequence[str]) -> Graph:
    """What `outputs` need of the network. The graph shares the network's weights, and never changes them."""
    inputs = {name: net.inputs[name] for name in net.inputs_for(outputs)}
    values, taken = {name: name for name in inputs}, set(net.shapes)
    nodes: list[Node] = []

    def append(step: Step, op: ops.Op, reads: Sequence[str], tops: Sequence[str]) -> list[str]:
        names = [f"{top}~{len(nodes)}" for top in tops]
        while taken.intersection(names):
            names = [f"{name}'" for name in names]
        nodes.append(Node(op, tuple(reads), tuple(names), describe(step.layer.spec)))
        return names

    def add(step: Step, op: ops.Op, *reads: str) -> str:
        return append(step, op, reads, step.tops[:1])[0]

    for step, _ in net.plan(outputs):
        if isinstance(step.layer, Source):
            continue
        reads = [values[name] for name in step.bottoms]
        lifter = LIFTERS.get(step.layer.spec.type) if is_built_in(step.layer) else None
        tops = lifter(step, reads, partial(add, step)) if lifter else None
        if tops is None:
            tops = append(step, ops.Opaque(step.layer, partial(_top_shapes, step.layer)), reads, step.tops)
        values.update(zip(step.tops, tops, strict=True))
    return Graph(inputs, tuple(nodes), {name: values[name] for name in outputs}).pruned()


def is_built_in(layer: Layer) -> bool:
    """Whether all the code behind a layer is this package's."""
    return type(layer).__module__.startswith("caffe_compat.") and not getattr(layer, "runs_on_host", False)


def is_traceable(layer: Layer) -> bool:
    """Whether a layer computes in torch alone, as exporting it and recording it for a GPU need."""
    return getattr(layer, "exportable", True)


def _top_shapes(layer: Layer, *bottoms: Shape) -> list[Shape]:
    try:
        return layer.top_shapes(*bottoms)
    except (RuntimeError, IndexError, ValueError) as error:
        raise CaffeCompatError(str(error).partition("\n")[0]) from error


def _weight_and_bias(step: Step) -> tuple[Floats, Floats]:
    weight, *bias = (blob.detach().float().cpu().numpy() for blob in step.layer.blobs)
    return weight, bias[0] if bias else np.zeros(step.top_shapes[0][1], np.float32)


def _convolution(step: Step, reads: list[str], add: Add) -> list[str] | None:
    settings = step.layer.spec.convolution_param
    if len(step.bottom_shapes[0]) != 4 or settings.axis % 4 != 1:
        return None
    window = read_window(settings)
    if step.layer.spec.type == "Convolution":
        sliding = Sliding(window.kernel, window.stride, window.pad, window.pad, window.dilation)
        return [add(ops.Conv(*_weight_and_bias(step), sliding, settings.group), x) for x in reads]
    sliding = Sliding(window.kernel, window.stride, dilation=window.dilation)
    tops = [add(ops.Deconv(*_weight_and_bias(step), sliding, settings.group), x) for x in reads]
    return [add(ops.Trim(window.pad, window.pad), top) for top in tops] if any(window.pad) else tops


def _inner_product(step: Step, reads: list[str], add: Add) -> list[str] | None:
    if len(step.top_shapes[0]) != 2:
        return None
    weight, bias = _weight_and_bias(step)
    return [add(ops.Dense(weight.T if step.layer.spec.inner_product_param.transpose else weight, bias), *reads)]


def _pooling(step: Step, reads: list[str], add: Add) -> list[str] | None:
    layer = step.layer
    if not isinstance(layer, Pooling) or layer.masked or layer.method == "STOCHASTIC":
        return None
    window = layer.window
    if any(end >= kernel for end, kernel in zip(layer.ends, window.kernel, strict=True)):
        return None  # the last window may be empty
    sliding = None if layer.whole else Sliding(window.kernel, window.stride, window.pad, layer.ends)
    if layer.method == "MAX" or not any(window.pad):
        return [add(ops.Pool("max" if layer.method == "MAX" else "mean", sliding), *reads)]
    # Caffe's mean counts the pad that was asked for, but not the one from rounding up.
    return None if layer.overhangs else [add(ops.Pool("padded mean", sliding), *reads)]


def _per_channel_affine(step: Step, reads: list[str], add: Add) -> list[str] | None:
    """These types may scale and shift each channel. Whether one does, and by how much, is found by running it."""
    shape, layer = step.bottom_shapes[0], step.layer
    if len(reads) != 1 or len(step.tops) != 1 or len(shape) < 2 or layer.training:
        return None
    settings = layer.spec
    if settings.batch_norm_param.HasField("use_global_stats") and not settings.batch_norm_param.use_global_stats:
        return None
    if settings.type == "BN" and enum_name(settings.bn_param, "bn_mode") == "LEARN":
        return None  # it goes by the batch, which one probe cannot reveal
    if settings.dropout_param.sample_weights_test or settings.power_param.power != 1:
        return None
    if any(blob.numel() not in (1, shape[1]) for blob in layer.blobs):
        return None
    # A power of two, so large that the shift takes none of the scale's digits.
    far = 2.0**40
    levels = torch.tensor([0, far, -far, 1]).reshape(4, *[1] * (len(shape) - 1))
    probe = levels.expand(4, shape[1], *[2] * (len(shape) - 2)).contiguous()
    state = {name: value.detach().cpu().clone() for name, value in layer.state_dict().items()}
    try:
        with torch.no_grad():
            (found,) = as_tuple(torch.func.functional_call(layer, state, (probe,), tie_weights=False))
    except (CaffeCompatError, RuntimeError):
        return None
    seen = found.reshape(4, shape[1], -1).double().numpy()
    shift, scale = seen[0, :, :1], (seen[1, :, :1] - seen[2, :, :1]) / (2 * far)
    expected = levels.reshape(4, 1, 1).numpy() * scale + shift
    if not (np.abs(seen - expected) <= 1e-5 * (np.abs(expected) + np.abs(shift))).all():
        return None
    if (scale == 1).all() and not shift.any():
        return reads
    return [add(ops.Affine(scale.ravel().astype(np.float32), shift.ravel().astype(np.float32)), *reads)]


def _rectifier(step: Step, reads: list[str], add: Add) -> list[str]:
    blobs = step.layer.blobs
    slopes = blobs[0].detach().cpu().numpy() if blobs else step.layer.spec.relu_param.negative_slope
    return [add(ops.Rectify(np.asarray(slopes, np.float32).ravel()), *reads)]


def _eltwise(step: Step, reads: list[str], add: Add) -> list[str] | None:
    settings, shape = step.layer.spec.eltwise_param, step.bottom_shapes[0]
    if settings.coeff and len(shape) < 2:
        return None
    for index, coefficient in enumerate(settings.coeff):
        if coefficient != 1:
            scale = np.full(shape[1], coefficient, np.float32)
            reads[index] = add(ops.Affine(scale, np.zeros_like(scale)), reads[index])
    method = enum_name(settings, "operation")
    return [add(ops.Combine("sum" if method == "SUM" else "max" if method == "MAX" else "product"), *reads)]


def _concat(step: Step, reads: list[str], add: Add) -> list[str]:
    settings = step.layer.spec.concat_param
    axis = settings.concat_dim if settings.HasField("concat_dim") else settings.axis
    return [add(ops.Concat(axis % len(step.top_shapes[0])), *reads)] if len(reads) > 1 else reads


def _slice(step: Step, reads: list[str], add: Add) -> list[str] | None:
    settings, shape = step.layer.spec.slice_param, step.bottom_shapes[0]
    if (settings.slice_dim if settings.HasField("slice_dim") else settings.axis) % len(shape) != 1:
        return None
    bounds = [0, *accumulate(top[1] for top in step.top_shapes)]
    return [add(ops.Channels(start, stop, shape[1]), *reads) for start, stop in pairwise(bounds)]


def _crop(step: Step, reads: list[str], add: Add) -> list[str]:
    settings, rank = step.layer.spec.crop_param, len(step.bottom_shapes[0])
    offsets = tuple(settings.offset) or (0,)
    return [add(ops.Crop(offsets * ((rank - settings.axis % rank) // len(offsets))), *reads)]


def _max_selection(step: Step, reads: list[str], add: Add) -> list[str]:
    masks, *logits = reads
    streams = step.bottom_shapes[0][1]
    weighted = add(ops.Combine("product"), masks, add(ops.Concat(1), *logits))
    return [add(ops.Combine("max"), *(add(ops.Channels(n, n + 1, streams), weighted) for n in range(streams)))]


LIFTERS: dict[str, Lifter] = {
    **dict.fromkeys(("Convolution", "Deconvolution"), _convolution),
    **dict.fromkeys(("BatchNorm", "BN", "PSPNetBN", "Scale", "Bias", "Power", "Dropout"), _per_channel_affine),
    **dict.fromkeys(("ReLU", "PReLU"), _rectifier),
    **dict.fromkeys(("Crop", "AutoCrop"), _crop),
    "Concat": _concat,
    "Eltwise": _eltwise,
    "InnerProduct": _inner_product,
    "MaxSelection": _max_selection,
    "Pooling": _pooling,
    "Sigmoid": lambda step, reads, add: [add(ops.Sigmoid(), *reads)],
    "Slice": _slice,
    "Softmax": lambda step, reads, add: [
        add(ops.Softmax(step.layer.spec.softmax_param.axis % len(step.top_shapes[0])), *reads)
    ],
    "Split": lambda step, reads, add: reads * len(step.tops),
}
