"""Sliding windows, and where each blob's pixels lie in the input picture. AutoCrop's offsets follow from that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.messages import Message

MAX_WINDOW = 1 << 20
# Beyond this a grid is of no use, and its fractions would grow with every layer.
_MAX_STEP_BITS = 64


@dataclass(frozen=True)
class Window:
    """A convolution's or pooling's settings, with one value for each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    pad: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def extent(self) -> tuple[int, ...]:
        """The pixels that the dilated kernel spans."""
        return tuple(dilation * (kernel - 1) + 1 for kernel, dilation in zip(self.kernel, self.dilation, strict=True))

    def positions(self, size: Sequence[int], ends: Sequence[int] | None = None) -> tuple[int, ...]:
        """How often the window fits along each axis. `ends` replaces the padding at the far ends."""
        axes = zip(size, self.pad, ends or self.pad, self.extent, self.stride, strict=True)
        return tuple((length + before + after - extent) // stride + 1 for length, before, after, extent, stride in axes)


def end_pads(window: Window, ceil: bool) -> tuple[int, ...]:
    """The padding at the far ends with which rounding down gives as many windows as Caffe's Pooling has.

    Caffe rounds up. If it pads on any axis, it then drops a last window that starts beyond the map.
    """
    ends = [pad + (stride - 1) * ceil for pad, stride in zip(window.pad, window.stride, strict=True)]
    return tuple(map(min, ends, (kernel - 1 for kernel in window.kernel)) if any(window.pad) else ends)


def read_window(settings: Message, axes: int = 2, default_kernel: int = 0) -> Window:
    """The window of a `convolution_param` or `pooling_param`, however it is spelt."""
    return Window(
        kernel=_per_axis(settings, "kernel_size", axes, default=default_kernel, least=1),
        stride=_per_axis(settings, "stride", axes, default=1, least=1),
        pad=_per_axis(settings, "pad", axes, default=0, least=0),
        dilation=_per_axis(settings, "dilation", axes, default=1, least=1),
    )


def _per_axis(settings: Message, name: str, axes: int, default: int, least: int) -> tuple[int, ...]:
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


@dataclass(frozen=True)
class Grid:
    """Along one axis, pixel i of a blob is centred on position `step * i + origin` of the input."""

    step: Fraction = Fraction(1)
    origin: Fraction = Fraction(0)

    def then(self, step: Fraction, origin: Fraction) -> "Grid":
        return Grid(self.step * step, self.origin + self.step * origin)

    @property
    def is_tame(self) -> bool:
        return (self.step.numerator * self.step.denominator * self.origin.denominator).bit_length() <= _MAX_STEP_BITS


Grids = tuple[Grid, ...]
_IN_PLACE = [(Fraction(1), Fraction(0))] * 2
# With this many bottoms, these layers resize to the pixels of their last.
_WITH_REFERENCE = {"Upsample": 3, "Interp": 2, "Resample": 2, "Downsample": 2}


class Alignment:
    """Follows a network layer by layer, and knows each blob's (row, column) grids where they can be known."""

    def __init__(self) -> None:
        self.grids: dict[str, Grids | None] = {}

    def offsets(self, crop: Message) -> tuple[int, ...]:
        """How much of its first bottom a crop must skip to line up with its second."""
        if len(crop.bottom) != 2:
            raise CaffeCompatError(f"needs 2 bottoms, not {len(crop.bottom)}")
        source, reference = (self.grids.get(name) for name in crop.bottom)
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

    def add(self, layer: Message, keeps_size: bool = True) -> None:
        """Take in the next layer. A type without a rule here counts as pixel by pixel if it `keeps_size`."""
        for index, top in enumerate(layer.top):
            if not layer.bottom:
                self.grids[top] = (Grid(), Grid())
                continue
            if len(layer.bottom) == _WITH_REFERENCE.get(layer.type):
                self.grids[top] = None if _rounds_up(layer) else self.grids.get(layer.bottom[-1])
                continue
            pairwise = layer.type in ("Convolution", "Deconvolution") and index < len(layer.bottom)
            before = self.grids.get(layer.bottom[index if pairwise else 1 if layer.type == "Axpy" else 0])
            moves = before and _moves(layer, keeps_size or layer.type == "Axpy")
            if moves is _IN_PLACE:
                self.grids[top] = before
                continue
            after = tuple(map(Grid.then, before, *zip(*moves, strict=True))) if before and moves else None
            self.grids[top] = after if after and all(grid.is_tame for grid in after) else None


def _moves(layer: Message, keeps_size: bool) -> list[tuple[Fraction, Fraction]] | None:
    """For each axis, the (step, origin) of a layer's top in the pixels of its bottom."""
    if layer.type in ("Crop", "AutoCrop"):
        offsets: Iterable[int] = (list(layer.crop_param.offset) or [0]) * 2
        skipped = [0, *layer.crop_param.offset[-1:]] if layer.crop_param.axis in (3, -1) else offsets
        return [(Fraction(1), Fraction(offset)) for offset in [0, *skipped][-2:]]
    if layer.type == "CropCenter":
        return [(Fraction(1), Fraction(margin)) for margin in [0, 0, *layer.crop_center_param.crop_size][-2:]]
    if layer.type in ("Upsample", "Interp", "Resample"):
        return _resizing_moves(layer)
    if layer.type not in ("Convolution", "Deconvolution", "Im2col", "Pooling"):
        return _IN_PLACE if keeps_size else None
    try:
        window = read_window(layer.pooling_param if layer.type == "Pooling" else layer.convolution_param)
    except CaffeCompatError:
        return None  # global or not two-dimensional; a real fault is the layer's to report
    centres = [Fraction(extent - 1, 2) - pad for extent, pad in zip(window.extent, window.pad, strict=True)]
    if layer.type == "Deconvolution":
        return [(Fraction(1, stride), -centre / stride) for stride, centre in zip(window.stride, centres, strict=True)]
    return [(Fraction(stride), centre) for stride, centre in zip(window.stride, centres, strict=True)]


def _resizing_moves(layer: Message) -> list[tuple[Fraction, Fraction]] | None:
    """None where a fixed size is asked for, since the step then depends on the input's."""
    if layer.type == "Interp":  # the first pixels coincide
        interp = layer.interp_param
        if interp.height or interp.zoom_factor < 1 or interp.shrink_factor < 1:
            return None
        return [(Fraction(interp.shrink_factor, interp.zoom_factor), Fraction(-interp.pad_beg))] * 2
    upsample, resample = layer.upsample_param, layer.resample_param
    factors = [upsample.scale_h or upsample.scale, upsample.scale_w or upsample.scale]
    if layer.type == "Resample":
        factors = [0 if resample.height or _rounds_up(layer) else resample.factor] * 2
    if not all(0 < factor <= MAX_WINDOW for factor in factors):
        return None
    return [(step, (step - 1) / 2) for step in (1 / Fraction(factor) for factor in factors)]  # the edges coincide


def _rounds_up(layer: Message) -> bool:
    return bool(layer.resample_param.height_multiple * layer.resample_param.width_multiple != 1)
