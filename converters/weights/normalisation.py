"""Moving a change of input preprocessing into the first convolution."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from caffe_compat.converters.weights.stored import Weights
from caffe_compat.converters.weights.trunk_names import resnet_norms
from caffe_compat.errors import CaffeCompatError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Colours:
    """A network gets (value - mean) * scale, where values are 0 to 255. Each has three numbers, in `order`."""

    order: str
    mean: ArrayLike
    scale: ArrayLike

    def in_order(self, order: str) -> tuple[np.ndarray, np.ndarray]:
        channels = [self.order.index(channel) for channel in order]
        return np.take(self.mean, channels).astype(float), np.take(self.scale, channels).astype(float)


IMAGENET = Colours("RGB", (123.675, 116.28, 103.53), 1 / (255 * np.array([0.229, 0.224, 0.225])))
CAFFE_IMAGENET = Colours("BGR", (103.53, 116.28, 123.675), (1, 1, 1))


def refolded(weights: Weights, layer: str, was: Colours, now: Colours) -> Weights:
    """Weights that give the same results when `layer` is fed `now` in place of `was`.

    Order and scale fold in exactly. So does a change of mean, except where the filters reach into the padding, whose
    zeros now stand for another colour.
    """
    filters, *bias = weights.blobs[layer]
    if filters.ndim != 4 or filters.shape[1] != 3:
        raise CaffeCompatError(f"{weights.origin}: layer {layer!r} does not read three colours")
    (old_mean, old_scale), (mean, scale) = was.in_order(now.order), now.in_order(now.order)
    if not scale.all():
        raise CaffeCompatError(f"{weights.origin}: cannot be adapted to an input whose scale is 0")
    ordered = filters[:, [was.order.index(channel) for channel in now.order]] * old_scale[:, None, None]
    offset = np.einsum("oihw,i->o", ordered, mean - old_mean)
    blobs = weights.blobs | {layer: [(ordered / scale[:, None, None]).astype(np.float32), *bias]}
    if (gap := np.abs(mean - old_mean).max()) > 1e-3:
        norm = blobs.get(resnet_norms(layer)[0], [])
        if bias and bias[0].size == offset.size:
            blobs[layer][1] = (bias[0].ravel() + offset).astype(np.float32)
        elif len(norm) == 3 and norm[0].size == offset.size and norm[2].size == 1:
            shifted = norm[0].ravel() - offset * norm[2].item()
            blobs[resnet_norms(layer)[0]] = [shifted.astype(np.float32), *norm[1:]]
        else:
            raise CaffeCompatError(f"{weights.origin}: layer {layer!r} has no bias or BatchNorm to take another mean")
        logger.info(
            "%s: the input's mean differs by up to %.3g of 255 from the one that these weights were trained with. "
            "That is folded into %r, exactly except at the picture's border, which is padded with the new mean",
            *(weights.origin, gap, layer),
        )
    return replace(weights, blobs=blobs, imagenet_layer="")


def for_caffe_input(weights: Weights) -> Weights:
    """For a file with no network beside it: an ImageNet trunk gets Caffe's usual input, which is exact."""
    if not weights.imagenet_layer:
        return weights
    logger.info("%s: converted for BGR pictures, 0-255, minus %s", weights.origin, CAFFE_IMAGENET.mean)
    return refolded(weights, weights.imagenet_layer, IMAGENET, CAFFE_IMAGENET)
