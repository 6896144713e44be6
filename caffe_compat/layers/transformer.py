"""The layers of vision transformers. They keep blobs as NxCxHxW, so a 1x1 Convolution is their linear layer."""

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.layers.base import GraphLayer, require_positive
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.shaping import reshaped
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.geometry import MAX_WINDOW, Window
from caffe_compat.schema.messages import enum_name
from caffe_compat.schema.shapes import Shape, require_channels, require_pictures

# The cubic kernel's slope at distance 1, as in torch and OpenCV.
_CUBIC = -0.75
_LARGEST_MULTIPLE = 1024


@built_in("MirrorEdges")
class MirrorEdges(GraphLayer):
    """Gives a strided network the kind of size that it was trained on, so that it draws no frame on others."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.mirror_edges_param
        if not settings.remainder < settings.multiple <= _LARGEST_MULTIPLE:
            raise CaffeCompatError(f"multiple must be above remainder, and at most {_LARGEST_MULTIPLE}")
        self.op = ops.MirrorEdges(settings.multiple, settings.remainder)

    def forward(self, x: Value) -> Value:
        return apply(self.op, x)


@built_in("GELU")
class GELU(GraphLayer):
    """The exact form."""

    def forward(self, x: Value) -> Value:
        return apply(ops.Gelu(), x)


@built_in("LayerNorm")
class LayerNorm(GraphLayer):
    """Over the channels of each pixel. Its blobs are a scale and a shift."""

    def setup(self, *bottoms: Shape) -> None:
        require_pictures(*bottoms)
        require_positive(self.spec.layer_norm_param, "eps")
        self.eps: float = self.spec.layer_norm_param.eps
        self.add_blob(bottoms[0][1:2], 1.0)
        self.add_blob(bottoms[0][1:2])

    def forward(self, x: Value) -> Value:
        return apply(ops.LayerNorm(self.blobs[0], self.blobs[1], self.eps), x)


@built_in("WindowAttention")
class WindowAttention(GraphLayer):
    """Multi-head self-attention. Its blobs are the weights and the biases of the queries, keys and values in turn."""

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.window_attention_param
        require_pictures(*bottoms)
        require_positive(settings, "num_output", "heads", "window", "query_stride")
        if settings.num_output % settings.heads or settings.window % settings.query_stride:
            raise CaffeCompatError("num_output must be a multiple of heads, and window of query_stride")
        if settings.window > MAX_WINDOW or (settings.fit_windows and settings.query_stride > 1):
            raise CaffeCompatError(f"window is at most {MAX_WINDOW:,}, and fit_windows takes no query_stride")
        self.op = ops.Attention(settings.heads, settings.window, settings.fit_windows, settings.query_stride)
        self.add_blob((3 * settings.num_output, bottoms[0][1]), settings.weight_filler)
        self.add_blob((3 * settings.num_output,))

    def forward(self, x: Value) -> Value:
        weight, (query_bias, _, value_bias) = self.blobs[0][:, :, None, None], self.blobs[1].chunk(3)
        square, spare = (self.op.query_stride,) * 2, (self.op.query_stride - 1,) * 2
        # The zeros that fill the last windows take part in the pooling too.
        queries = apply(
            ops.Conv(weight[: len(query_bias)], query_bias), apply(ops.Pad((0, 0), spare), x) if any(spare) else x
        )
        queries = apply(ops.Pool("max", Window(square, square)), queries) if any(spare) else queries
        # The keys' bias moves all of a query's scores alike, and the values' bias passes through their mean.
        memory = apply(ops.Conv(weight[len(query_bias) :], None), x)
        return apply(ops.Affine(None, value_bias), apply(self.op, queries, memory))


@built_in("PositionEmbedding")
class PositionEmbedding(GraphLayer):
    """Adds a learned square, (1, C, size, size), which is stretched or tiled to the bottom's size."""

    places: Tensor
    nearest: Tensor

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.position_embedding_param
        require_pictures(*bottoms)
        require_positive(settings, "size")
        self.size, self.tiled = settings.size, enum_name(settings, "method") == "TILE"
        self.add_blob((1, bottoms[0][1], self.size, self.size), settings.filler)
        # The kernel reaches two places beyond each end, where the end's value is repeated.
        places = torch.arange(-2, self.size + 2)
        self.register_buffer("places", places.float(), persistent=False)
        self.register_buffer("nearest", torch.eye(self.size)[places.clamp(0, self.size - 1)], persistent=False)

    def forward(self, x: Value) -> Value:
        square = self.blobs[0][0].permute(1, 2, 0)
        require_channels(x.shape, square.shape[2])
        rows = reshaped(apply(ops.MatMul(), self._shares(x, 2), square.flatten(1)), -1, *square.shape[1:])
        pixels = apply(ops.MatMul(), self._shares(x, 3), rows)
        return x + apply(ops.Transpose((0, 3, 1, 2)), apply(ops.Reshape((1,), 0, 0), pixels))

    def _shares(self, x: Value, axis: int) -> Value:
        """For each line of the bottom along that axis, how much it takes of each line of the square."""
        lines = reshaped(apply(ops.Range(axis), x), -1, 1)
        if self.tiled:
            lines = lines - apply(ops.Function("floor"), (lines + 0.5) / self.size) * self.size
            return apply(ops.Relu(), apply(ops.Function("abs"), lines - self.places[2:-2]) * -1 + 1)
        centres = (lines + 0.5) * self.size / apply(ops.Length(axis), x) - 0.5
        distance = apply(ops.Function("abs"), centres - self.places)
        near, far = apply(ops.Clip(0, 1), distance), apply(ops.Clip(1, 2), distance)
        # Each piece of the kernel is 0 where the other one applies.
        kernel = (near * (_CUBIC + 2) - (_CUBIC + 3)) * near * near + 1 + (((far - 5) * far + 8) * far - 4) * _CUBIC
        return apply(ops.MatMul(), kernel, self.nearest)
