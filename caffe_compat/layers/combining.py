"""Layers that join several blobs into one."""

import math
from collections.abc import Sequence

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.activations import affine
from caffe_compat.layers.base import GraphLayer, stock_layer
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.messages import Message, enum_name
from caffe_compat.schema.shapes import Shape, canonical_axis, show_shape


def axis_or_legacy_dim(settings: Message, legacy: str, rank: int) -> int:
    if settings.HasField("axis") and settings.HasField(legacy):
        raise CaffeCompatError(f"give axis or {legacy}, not both")
    return canonical_axis(getattr(settings, legacy) if settings.HasField(legacy) else settings.axis, rank)


def concatenated(blobs: Sequence[Value], axis: int) -> Value:
    return apply(ops.Concat(axis), *blobs) if len(blobs) > 1 else blobs[0]


@built_in("Concat")
class Concat(GraphLayer):
    preserves = "values"
    bottoms = (1, None)

    def setup(self, *bottoms: Shape) -> None:
        self.axis = axis_or_legacy_dim(self.spec.concat_param, "concat_dim", len(bottoms[0]))

    def forward(self, *bottoms: Value) -> Value:
        return concatenated(bottoms, self.axis)


@built_in("Eltwise")
class Eltwise(GraphLayer):
    """One bottom is allowed, as in the FlowNet fork, which scales a blob that way.

    As in OpenCV, a bottom of NxCx1x1 stands for that value at every pixel.
    """

    bottoms = (1, None)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.eltwise_param
        self.operation = enum_name(settings, "operation")
        self.coefficients: list[float] = list(settings.coeff) or [1.0] * len(bottoms)
        self.spreads = len(set(bottoms)) == 2 and (*bottoms[0][:2], 1, 1) in bottoms and set(map(len, bottoms)) == {4}
        if len(self.coefficients) != len(bottoms):
            raise CaffeCompatError(f"coeff has {len(self.coefficients)} values for {len(bottoms)} bottoms")
        if self.operation != "SUM" and set(self.coefficients) != {1}:
            raise CaffeCompatError(f"coeff applies to the operation SUM only, not to {self.operation}")

    def forward(self, *bottoms: Value) -> Value:
        terms = [affine(blob, coefficient, 0) for blob, coefficient in zip(bottoms, self.coefficients, strict=True)]
        if len(terms) == 1:
            return terms[0]
        if self.spreads:
            terms = _spread(terms)
        if self.operation == "MAX":  # in a tie Caffe prefers the second bottom, then the first, then the others
            return apply(ops.Combine("max"), *terms[1::-1], *terms[2:])
        return apply(ops.Combine("sum" if self.operation == "SUM" else "product"), *terms)


def _spread(blobs: Sequence[Value]) -> list[Value]:
    """Those of NxCx1x1 repeated to the size of the largest."""
    largest = max(blobs, key=lambda blob: math.prod(blob.shape))
    zeros = apply(ops.Step(math.inf), largest)
    return [zeros + blob if tuple(blob.shape) == (*largest.shape[:2], 1, 1) else blob for blob in blobs]


@built_in("Axpy")
class Axpy(GraphLayer):
    """a * x + y, where a has one value for each image and channel, as in squeeze-and-excitation."""

    bottoms = (3, 3)

    def forward(self, a: Value, x: Value, y: Value) -> Value:
        if x.ndim < 2 or a.shape[:2] != x.shape[:2] or any(size != 1 for size in a.shape[2:]):
            shown = f"{show_shape(x.shape)}, not {show_shape(a.shape)}"
            raise CaffeCompatError(f"the first bottom must be NxCx1x1 for {shown}")
        factors = apply(ops.Align(0), apply(ops.Reshape((-1,), 1, a.ndim), a), x)
        return apply(ops.Combine("sum"), x * factors, y)


@built_in("MaxSelection")
class MaxSelection(GraphLayer):
    """Selection fusion: the largest of mask times prediction over the streams.

    The first bottom holds one linear mask for each stream, (N, S, H, W). The others are the streams' logits, as S
    blobs of (N, 1, H, W) or one of (N, S, H, W). The top is a logit, (N, 1, H, W).
    """

    bottoms = (2, None)

    def forward(self, masks: Value, *predictions: Value) -> Value:
        if any(blob.ndim < 2 for blob in (masks, *predictions)) or (
            sum(blob.shape[1] for blob in predictions) != masks.shape[1]
        ):
            shown = show_shape(*(blob.shape for blob in predictions))
            raise CaffeCompatError(f"the masks, {show_shape(masks.shape)}, need one prediction a channel, not {shown}")
        weighted = apply(ops.Combine("product"), masks, concatenated(predictions, 1))
        return apply(ops.Combine("max"), *(apply(ops.Slice(1, n, n + 1), weighted) for n in range(masks.shape[1])))

    def as_bvlc(self, spec: Message, bottoms: Sequence[Shape]) -> list[Message]:
        name, (masks, *predictions), streams = spec.name, spec.bottom, bottoms[0][1]
        parts = [f"{name}_stream{number}" for number in range(streams)]
        products = [f"{name}_masked"] if streams > 1 else spec.top
        factors = [masks, f"{name}_streams"]
        layers = [
            stock_layer(f"{name}_streams", "Concat", predictions),
            stock_layer(f"{name}_masked", "Eltwise", factors, products, eltwise_param={"operation": "PROD"}),
            stock_layer(f"{name}_parts", "Slice", products, parts, slice_param={"slice_point": range(1, streams)}),
            stock_layer(name, "Eltwise", parts, spec.top, eltwise_param={"operation": "MAX"}),
        ]
        return layers if streams > 1 else layers[:2]
