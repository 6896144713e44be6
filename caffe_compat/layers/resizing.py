"""SegNet's unpooling and PSPNet's bilinear resizing."""

from collections.abc import Mapping

from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph import ops
from caffe_compat.graph.symbols import Symbol
from caffe_compat.layers.base import GraphLayer, require_positive
from caffe_compat.layers.index_guard import guarded_indices
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply
from caffe_compat.schema.geometry import Window
from caffe_compat.schema.shapes import Shape


@built_in("Upsample")
class Upsample(GraphLayer):
    """Puts each value back where a Pooling's mask, the second bottom, says that the maximum was.

    A third bottom gives the size. The Pooling's own bottom is added as that, since the mask means nothing in a map of
    another width; so the sizes in the prototxt, which suit one input size, only count for a mask from elsewhere.
    With one bottom, as in the YOLO forks, each value is repeated.
    """

    listed_bottoms = 2
    bottoms = (1, 3)
    window: Window | None = None

    def connect(self, blobs: Mapping[str, Symbol]) -> None:
        mask = blobs[self.spec.bottom[1]] if len(self.spec.bottom) == 2 else None
        if mask and mask.call and mask.index and isinstance(mask.call.op, ops.PoolWithIndices):
            (pooled,) = mask.call.inputs
            if blobs[pooled.blob].shape == pooled.shape:
                self.spec.bottom.append(pooled.blob)
                self.window = mask.call.op.window

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.upsample_param
        fixed = (settings.upsample_h, settings.upsample_w)
        by_axis = settings.HasField("scale_h") or settings.HasField("scale_w")
        scale = (settings.scale_h, settings.scale_w) if by_axis else (settings.scale,) * 2
        shortfall = (-settings.pad_out_h, -settings.pad_out_w)
        if any(fixed):
            require_positive(settings, "upsample_h", "upsample_w")
        else:
            require_positive(settings, *(("scale_h", "scale_w") if by_axis else ("scale",)))
        if len(bottoms) == 1 and any(fixed + shortfall):
            raise CaffeCompatError("without a mask as the second bottom, only the scale can be set")
        rule = ops.SizeRule((0, 0), fixed) if any(fixed) else ops.SizeRule(scale, shortfall)
        unpool = ops.Unpool(rule if len(bottoms) == 2 else None, self.window)
        self.op = ops.Resize(rule, "nearest") if len(bottoms) == 1 else unpool

    def forward(self, *bottoms: Value) -> Value:
        if len(bottoms) > 1 and self.window is None and isinstance(bottoms[1], Tensor):
            height, width = self.top_shapes(*(tuple(blob.shape) for blob in bottoms))[0][2:]
            guarded_indices(bottoms[1], height * width, "mask's index")
        return apply(self.op, *bottoms)


@built_in("Interp")
class Interp(GraphLayer):
    """Bilinear resizing that keeps the corner pixels in place. A second bottom gives the size."""

    bottoms = (1, 2)

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.interp_param
        require_positive(settings, "zoom_factor", "shrink_factor")
        fixed = (settings.height, settings.width)
        by_factor = settings.HasField("zoom_factor") or settings.HasField("shrink_factor")
        if by_factor + any(fixed) + (len(bottoms) == 2) != 1:
            raise CaffeCompatError("give one of: zoom_factor or shrink_factor, height and width, or a second bottom")
        if any(fixed):
            require_positive(settings, "height", "width")
        if max(settings.pad_beg, settings.pad_end) > 0:
            raise CaffeCompatError("pad_beg and pad_end can only crop, so they must not be above 0")
        self.trim = ops.Trim((-settings.pad_beg,) * 2, (-settings.pad_end,) * 2)
        zoomed = ops.SizeRule((settings.zoom_factor,) * 2, (1, 1), settings.shrink_factor, lead=-1)
        self.op = ops.Resize(zoomed if by_factor else ops.SizeRule((0, 0), fixed) if any(fixed) else None, "linear")

    def forward(self, x: Value, *reference: Value) -> Value:
        return apply(self.op, apply(self.trim, x) if any(self.trim.before + self.trim.after) else x, *reference)
