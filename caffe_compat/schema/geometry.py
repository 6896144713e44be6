"""Window windows, and where each blob's pixels lie in the input picture. AutoCrop's offsets follow from that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.messages import Message

MAX_WINDOW = 1 << 20
# Beyond this a grid is of no use, and its fractions would grow with every layer.
_MAX_STEP_BITS = 64

# One value for each spatial axis.
Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Reach:
    """Along one axis, output pixel i depends on the input pixels from `step * i + first` to `step * i + last`."""

    step: Fraction | int = 1
    first: Fraction | int = 0
    last: Fraction | int = 0
    # Output pixels that the input would allow at the far end, but that are left out.
    cut: int = 0


@dataclass(frozen=True)
class Window:
    """A kernel that slides over a padded blob, and stops where it no longer fits."""

    kernel: Sizes
    stride: Sizes = (1, 1)
    before: Sizes = (0, 0)
    after: Sizes = (0, 0)
    dilation: Sizes = (1, 1)

    @property
    def extent(self) -> Sizes:
        """The pixels that the dilated kernel spans."""
        return tuple(dilation * (kernel - 1) + 1 for kernel, dilation in zip(self.kernel, self.dilation, strict=True))

    def positions(self, size: Sequence[int]) -> Sizes:
        """How often the window fits along each axis."""
        axes = zip(size, self.before, self.after, self.extent, self.stride, strict=True)
        return tuple((length + before + after - extent) // stride + 1 for length, before, after, extent, stride in axes)

    def covered(self, positions: Sequence[int]) -> Sizes:
        """The size that so many windows cover, which is a Deconvolution's."""
        axes = zip(positions, self.before, self.after, self.extent, self.stride, strict=True)
        return tuple((count - 1) * stride + extent - before - after for count, before, after, extent, stride in axes)

    def rounding_up(self) -> Window:
        """With the far ends padded so that it has as many positions as Caffe's Pooling, at every size.

        Caffe rounds up. If it pads on any axis, it then drops a last window that starts beyond the map.
        """
        ends = [pad + stride - 1 for pad, stride in zip(self.before, self.stride, strict=True)]
        limits = [kernel - 1 for kernel in self.kernel] if any(self.before) else ends
        return replace(self, after=tuple(map(min, ends, limits, strict=True)))

    def reach(self, axis: int) -> Reach:
        return Reach(self.stride[axis], -self.before[axis], self.extent[axis] - 1 - self.before[axis])

    def transposed_reach(self, axis: int) -> Reach:
        stride, extent, before = self.stride[axis], self.extent[axis], self.before[axis]
        cut = max(stride - extent + self.after[axis], 0)
        return Reach(Fraction(1, stride), Fraction(before - extent + 1, stride), Fraction(before, stride), cut)


POINT = Window((1, 1))


def read_window(settings: Message, axes: int = 2, default_kernel: int = 0) -> Window:
    """The window of a `convolution_param` or `pooling_param`, however it is spelt."""
    kernel = _per_axis(settings, "kernel_size", axes, default=default_kernel, least=1)
    stride = _per_axis(settings, "stride", axes, default=1, least=1)
    pad = _per_axis(settings, "pad", axes, default=0, least=0)
    return Window(kernel, stride, pad, pad, _per_axis(settings, "dilation", axes, default=1, least=1))


def _per_axis(settings: Message, name: str, axes: int, default: int, least: int) -> Sizes:
    given = {field.name: value for field, value in settings.ListFields()}
    listed = given.get(name, [default])
    values = (listed,) if isinstance(listed, int) else tuple(listed)
    pair = [f"{name.removesuffix('_size')}_{axis}" for axis in "hw"]
    if given.keys() & pair:
        if name in given or axes != 2:
            raise CaffeCompatError(f"{pair[0]} and {pair[1]} need two spatial axes, and replace {name}")
        values = tuple(given.get(one, 0) for one in pair)
    if len(values) not in (1, axes):
        raise CaffeCompatError(f"{name} has {len(values)} values, but there are {axes} spatial axes")
    if axes and not least <= min(values) <= max(values) <= MAX_WINDOW:
        raise CaffeCompatError(f"{name} must be from {least} to {MAX_WINDOW:,} on each axis")
    return values * (axes // len(values))


def read_crop_offsets(settings: Message, axes: int) -> Sizes:
    """The offsets of a `crop_param`, one for each of the cropped axes."""
    offsets = tuple(settings.offset) or (0,)
    if len(offsets) not in (1, axes):
        raise CaffeCompatError(f"offset has {len(offsets)} values for {axes} cropped axes")
    return offsets * (axes // len(offsets))


@dataclass(frozen=True)
class Grid:
    """Along one axis, pixel i of a blob is centred on position `step * i + origin` of the input."""

    step: Fraction = Fraction(1)
    origin: Fraction = Fraction(0)


# For the rows and the columns; None where they depend on the input's size.
Grids = tuple[Grid, ...] | None
INPUT_GRIDS = (Grid(), Grid())


def grids_through(grids: Grids, reaches: Sequence[Reach]) -> Grids:
    """Each output pixel lies at the centre of what it depends on."""
    if grids is None or all(reach.step == 1 and reach.first == -reach.last for reach in reaches):
        return grids
    moved = tuple(
        Grid(grid.step * reach.step, grid.origin + grid.step * (reach.first + reach.last) / 2)
        for grid, reach in zip(grids, reaches, strict=True)
    )
    bits = max((grid.step.numerator * grid.step.denominator * grid.origin.denominator).bit_length() for grid in moved)
    return moved if bits <= _MAX_STEP_BITS else None


def aligning_offsets(source: Grids, reference: Grids) -> Sizes:
    """How much of a blob a crop must skip to line up with another."""
    if source is None or reference is None:
        raise CaffeCompatError("cannot align, as an earlier layer resizes in another way; use Crop with an offset")
    pairs = list(zip(source, reference, strict=True))
    if any(a.step != b.step for a, b in pairs):
        raise CaffeCompatError(f"cannot align a blob of stride {source[0].step} with one of {reference[0].step}")
    offsets = [(b.origin - a.origin) / a.step for a, b in pairs]
    if any(offset < 0 or offset.denominator != 1 for offset in offsets):
        shown = ", ".join(f"{float(offset):g}" for offset in offsets)
        raise CaffeCompatError(f"aligning needs the offset ({shown}), which is not whole pixels from 0 up")
    return tuple(map(int, offsets))
