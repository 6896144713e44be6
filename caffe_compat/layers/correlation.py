"""FlowNet's Correlation."""

import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, refuse_fields, require_positive
from caffe_compat.layers.registry import built_in
from caffe_compat.schema.messages import enum_name
from caffe_compat.schema.shapes import Shape, require_pictures, require_same_shapes, show_shape

MAX_DISPLACEMENT = 256
_BLOCK = 16


@built_in("Correlation")
class Correlation(Layer):
    """Compares each patch of the first bottom with displaced patches of the second, one channel a displacement.

    A row is cut into blocks of pixels. One matrix product compares a block with everything within its reach in another
    row, and the wanted band is picked from that: more arithmetic than a loop over displacements, but far faster.

    It has MULTIPLY and SUBTRACT, any odd kernel and both strides. `max_displacement` is at most 256. `do_abs` and
    `single_direction` are refused.
    """

    bottoms = (2, 2)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.correlation_param
        require_positive(settings, "kernel_size", "stride_1", "stride_2")
        refuse_fields(settings, "do_abs", "single_direction")
        self.kernel, self.pad, self.reach = settings.kernel_size, settings.pad, settings.max_displacement
        if self.kernel % 2 == 0 or not settings.HasField("max_displacement") or self.reach > MAX_DISPLACEMENT:
            raise CaffeCompatError(f"needs an odd kernel_size, and a max_displacement of at most {MAX_DISPLACEMENT}")
        self.stride, self.gap = settings.stride_1, settings.stride_2
        # From the top left of all that a pixel can reach.
        self.shifts = range(self.reach % self.gap, 2 * self.reach + 1, self.gap)
        self.subtracts = enum_name(settings, "correlation_type") == "SUBTRACT"

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_pictures(*bottoms)
        require_same_shapes(*bottoms)
        size = [(length + 2 * (self.pad - self.reach) - self.kernel) // self.stride + 1 for length in bottoms[0][2:]]
        if min(size) < 1:
            raise CaffeCompatError(f"max_displacement and kernel_size do not fit {show_shape(bottoms[0])}; raise pad")
        return [(bottoms[0][0], len(self.shifts) ** 2, *size)]

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        require_same_shapes(first.shape, second.shape)
        first = functional.pad(first, [self.pad - self.reach] * 4)
        second = functional.pad(second, [self.pad] * 4)
        pixelwise = self._differences(first, second) if self.subtracts else self._products(first, second)
        if self.kernel == self.stride == 1:
            return pixelwise
        return functional.avg_pool2d(pixelwise, self.kernel, self.stride)

    def _differences(self, first: Tensor, second: Tensor) -> Tensor:
        height, width = first.shape[2:]
        moved = (second.narrow(2, y, height).narrow(3, x, width) for y in self.shifts for x in self.shifts)
        return torch.stack([(first - other).abs().mean(1) for other in moved], 1)

    def _products(self, first: Tensor, second: Tensor) -> Tensor:
        (batch, channels, height, width), device = first.shape, first.device
        span = _BLOCK + 2 * self.reach
        starts = torch.arange(0, width, _BLOCK, device=device)[:, None]
        # Rows come first, so that a vertical shift is a slice which needs no copy.
        blocks, reached = (
            x.permute(2, 0, 3, 1)[:, :, (starts + torch.arange(count, device=device)).clamp(max=x.shape[3] - 1)]
            for x, count in ((first, _BLOCK), (second, span))
        )
        blocks, reached = (blocks / channels).contiguous(), reached.contiguous().transpose(3, 4)
        shifts = torch.arange(self.shifts.start, self.shifts.stop, self.gap, device=device)
        band = (torch.arange(_BLOCK, device=device) * (span + 1) + shifts[:, None]).flatten()
        rows = [(blocks @ reached.narrow(0, y, height)).flatten(3).index_select(3, band) for y in self.shifts]
        found: Tensor = torch.cat(rows, 3).unflatten(
            3, (len(self.shifts) ** 2, _BLOCK)
        )  # (H, N, blocks, displacements, pixel)
        columns = found.permute(1, 3, 0, 2, 4).flatten(3)
        return columns.index_select(3, torch.arange(width, device=device)).reshape(batch, -1, height, width)
