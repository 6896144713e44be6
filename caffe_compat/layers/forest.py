"""The structured forest and its channels. They compute on the host, with no gradient and no ONNX form.

The package `forest` is imported only when one of them runs, because numba is slow to start.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer
from caffe_compat.layers.registry import built_in
from caffe_compat.media import Array
from caffe_compat.schema.shapes import Shape, show_shape

if TYPE_CHECKING:
    from caffe_compat.forest.trees import Forest


# Indices are stored in float32, which is exact up to 2**24.
_MOST_CHANNELS = 512
_RANGES = {
    "trees": (1, 256),
    "leaves": (2, 2**20),
    "sharpen": (0, 8),
    "patches": (2, 2**25),
    "positive_share": (0.01, 0.99),
    "features_per_node": (2, 2**16),
    "min_leaf": (1, 4096),
}


class _OnPictures(Layer):
    traceable = False

    def _each_picture(self, compute: Callable[..., Array], *bottoms: Tensor) -> Tensor:
        """Stack the (h, w, C) results of a function of (H, W, C) arrays."""
        shape = self.top_shapes(*(tuple(bottom.shape) for bottom in bottoms))[0]
        top = np.empty(shape, np.float32)
        for index, arrays in enumerate(_pictures(bottoms)):
            top[index] = np.atleast_3d(compute(*arrays)).transpose(2, 0, 1)
        return torch.from_numpy(top).to(bottoms[0].device)


class _Channels(_OnPictures):
    takes: ClassVar[dict[str, int]]  # each bottom's meaning and number of channels
    gives: ClassVar[int]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        for (meaning, channels), shape in zip(self.takes.items(), bottoms, strict=True):
            _require_shape(meaning, shape, bottoms[0], channels)
        return [(bottoms[0][0], self.gives, *_half(bottoms[0][2:]))]


@built_in("AppearanceChannels")
class AppearanceChannels(_Channels):
    """Colour and gradients of an RGB picture (0 to 255), at half its size.

    The 13 channels are Luv, and at two scales the gradient's length, whole and in four directions.
    """

    takes: ClassVar = {"picture": 3}
    gives = 13

    def forward(self, image: Tensor) -> Tensor:
        from caffe_compat.forest.channels import appearance_channels

        return self._each_picture(appearance_channels, image)


@built_in("FlowChannels")
class FlowChannels(_Channels):
    """The flow from a frame to its neighbour, the flow's gradients and its warping errors, at half size.

    The bottoms are the two frames and the flow. The 9 channels are the flow, its gradient whole and in four directions,
    and the warping errors of colour and of gradient.
    """

    bottoms = (3, 3)
    takes: ClassVar = {"frame": 3, "neighbouring frame": 3, "flow": 2}
    gives = 9

    def forward(self, image: Tensor, neighbour: Tensor, flow: Tensor) -> Tensor:
        from caffe_compat.forest.channels import flow_channels

        return self._each_picture(flow_channels, image, neighbour, flow)


@built_in("StructuredForest")
class StructuredForest(_OnPictures):
    """Boundaries from a picture and any channels at half its size, from 0 to 1. A third bottom is the label for `grow`.

    The blobs are the nodes, the leaves, and how many nodes test each channel.

    The picture serves for sharpening. There may be up to 512 channels from any layers, at half its size rounded up;
    join them with `Concat`. A label from 0.5 to 1 is a boundary, and patches that touch a label above 1 are left out.
    Give `SceneData` `one_annotator: true`, because several annotators' lines enclose slivers that are no regions.
    """

    is_grown = True
    bottoms = (2, 3)

    def setup(self, *bottoms: Shape) -> None:
        from caffe_compat.forest.trees import LEAF_WORDS

        self.param = settings = self.spec.structured_forest_param
        self.trees_per_patch = min(settings.trees_per_patch, settings.trees)
        given = {"trees_per_patch": (1, settings.trees)} if settings.HasField("trees_per_patch") else {}
        for name, (least, most) in (_RANGES | given).items():
            if not least <= round(getattr(settings, name), 6) <= most:
                raise CaffeCompatError(f"{name} must be from {least} to {most}, not {getattr(settings, name):g}")
        self.top_shapes(*bottoms)
        if not 1 <= bottoms[1][1] <= _MOST_CHANNELS:
            raise CaffeCompatError(f"takes 1 to {_MOST_CHANNELS} channels, not {bottoms[1][1]}")
        # Leaves without a boundary need a node each but no segments, so there is room for as many again.
        self.add_blob((settings.trees, 4 * settings.leaves, 4), learned=False)
        self.add_blob((settings.trees, settings.leaves, LEAF_WORDS + 1), learned=False)
        self.add_blob((bottoms[1][1],), learned=False)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        image, channels, *label = bottoms
        _require_shape("picture", image, image)
        count = self.blobs[2].numel() if self.blobs else None
        _require_shape("channels", channels, (*image[:2], *_half(image[2:])), count)
        for shape in label:
            _require_shape("label", shape, image, 1)
        return [(image[0], 1, *image[2:])]

    def forward(self, image: Tensor, channels: Tensor, label: Tensor | None = None) -> Tensor:
        from caffe_compat.forest.predicting import predict

        forest, options = self._forest(), (self.trees_per_patch, self.param.sharpen)
        return self._each_picture(lambda *arrays: predict(forest, *arrays, *options), image, channels)  # type: ignore[call-arg]

    def grow(self, batches: Iterable[tuple[Tensor, ...]], seed: int) -> None:
        """Replace the trees with new ones, grown from batches of the three bottoms."""
        from caffe_compat.forest.growing import Recipe, grow
        from caffe_compat.forest.patches import PatchPool
        from caffe_compat.forest.trees import channel_use

        if len(self.spec.bottom) < 3:
            raise CaffeCompatError("to be grown it needs a third bottom, the true boundaries")
        forest = self._forest()
        recipe = Recipe(*(getattr(self.param, name) for name in Recipe._fields))
        grow(forest, PatchPool(self._labelled(batches)), recipe, seed)
        for blob, values in zip(self.blobs, (*forest, channel_use(forest, self.blobs[2].numel())), strict=True):
            blob.detach().copy_(torch.from_numpy(values))

    def _labelled(self, batches: Iterable[tuple[Tensor, ...]]) -> Iterator[tuple[Array, Array]]:
        for batch in batches:
            self.top_shapes(*(tuple(bottom.shape) for bottom in batch))
            for channels, label in _pictures(batch[1:], finite=False):
                if not -0.5 <= channels.min() <= channels.max() <= 1.5:
                    raise CaffeCompatError(
                        f"the channels must lie between 0 and 1, but run from {channels.min():g} to {channels.max():g}"
                    )
                yield channels, label[..., 0]

    def _forest(self) -> Forest:
        from caffe_compat.forest.trees import Forest

        return Forest(*(self.blobs[index].detach().float().cpu().numpy() for index in range(2)))


def _pictures(bottoms: Iterable[Tensor], finite: bool = True) -> Iterator[list[Array]]:
    """Each item of a batch, as float32 (H, W, C) arrays."""
    for blobs in zip(*bottoms, strict=True):
        arrays = [np.ascontiguousarray(blob.detach().float().cpu().numpy().transpose(1, 2, 0)) for blob in blobs]
        if finite and not all(np.abs(array).max() < 1e9 for array in arrays):
            raise CaffeCompatError("a bottom holds NaN or absurdly large values")
        yield arrays


def _half(size: Shape) -> Shape:
    return tuple(-(-side // 2) for side in size)


def _require_shape(meaning: str, shape: Shape, like: Shape, channels: int | None = None) -> None:
    if len(shape) != 4 or 0 in shape[1:]:
        raise CaffeCompatError(f"the {meaning} must have the shape NxCxHxW, not {show_shape(shape)}")
    if shape != (wanted := (like[0], channels or shape[1], *like[2:])):
        raise CaffeCompatError(f"the {meaning} must have the shape {show_shape(wanted)}, not {show_shape(shape)}")
