"""VGG-16's ImageNet features at the narrow SegNet's width, since no one has trained that network on ImageNet."""

import logging
from collections.abc import Mapping

import torch
from scipy.linalg import qr
from torch import Tensor
from torch.nn import functional

from caffe_compat.converters.weights.stored import Weights
from caffe_compat.converters.weights.trunk_names import VGG16_CONVOLUTIONS
from caffe_compat.errors import CaffeCompatError

logger = logging.getLogger(__name__)

_MAX_ROWS = 30_000
_RIDGE = 0.01


@torch.no_grad()
def fit_narrow_encoder(vgg: Weights, widths: Mapping[str, int], pictures: Tensor) -> Weights:
    """Filters for the convolutions in `widths` that have VGG-16's names. `pictures` are normalised as for ImageNet.

    Layer by layer, the channels of VGG-16 that best span the rest are chosen, and the narrow filters are
    fitted to give those channels by least squares, from what the narrow layers before them give.
    """
    wide = narrow = functional.avg_pool2d(pictures, 2, ceil_mode=True)
    result = Weights({}, vgg.origin)
    for stage, count in enumerate(VGG16_CONVOLUTIONS, 1):
        for name in (f"conv{stage}_{index + 1}" for index in range(count)):
            if name not in widths:
                return result
            if len(vgg.blobs.get(name, [()])[0]) < widths[name]:
                raise CaffeCompatError(f"{vgg.origin}: expected the VGG-16 of timm or torchvision, with {name}")
            filters, *bias = map(torch.tensor, vgg.blobs[name])
            wanted = functional.conv2d(wide, filters, bias[0] if bias else None, padding=1)
            wide = wanted.relu()
            chosen = qr(_rows(wide).numpy(), mode="r", pivoting=True)[1][: widths[name]]
            fitted = _least_squares_filters(narrow, _rows(wanted)[:, chosen], name)
            result.blobs[name] = [fitted.numpy()]
            narrow = functional.batch_norm(
                functional.conv2d(narrow, fitted, padding=1), None, None, training=True
            ).relu()
        wide, narrow = (functional.max_pool2d(maps, 2, ceil_mode=True) for maps in (wide, narrow))
    return result


def _rows(maps: Tensor) -> Tensor:
    """A row of centred channels for each pixel of a fixed sample."""
    rows = maps.movedim(1, -1).flatten(0, -2)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_MAX_ROWS]]
    return rows - rows.mean(0)


def _least_squares_filters(inputs: Tensor, targets: Tensor, name: str) -> Tensor:
    patches = _rows(functional.unfold(inputs, 3, padding=1))
    gram = (patches.T @ patches).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-9)
    solution = torch.linalg.solve(gram, (patches.T @ targets).double()).float()
    explained = 1 - (patches @ solution - targets).square().sum() / targets.square().sum()
    logger.info("%s explains %.0f%% of the variance of VGG-16's chosen channels", name, 100 * explained)
    # Before a BN layer a filter's length only sets its effective learning rate, so it starts as a new one would.
    return (functional.normalize(solution.T, dim=1) * 2**0.5).reshape(targets.shape[1], -1, 3, 3)
