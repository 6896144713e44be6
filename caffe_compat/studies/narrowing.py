"""Trained VGG-16 trunks at a fraction of their width, since no one has trained such narrow ones on ImageNet."""

import logging
from collections.abc import Mapping, Sequence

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
            chosen = _spanning_channels(wide, widths[name])
            fitted = _least_squares_filters(narrow, _rows(wanted)[:, chosen], name)
            # Before a BN layer a filter's length only sets its effective learning rate, so it starts as a new one's.
            fitted = functional.normalize(fitted.flatten(1), dim=1).reshape(fitted.shape) * 2**0.5
            result.blobs[name] = [fitted.numpy()]
            narrow = functional.batch_norm(
                functional.conv2d(narrow, fitted, padding=1), None, None, training=True
            ).relu()
        wide, narrow = (functional.max_pool2d(maps, 2, ceil_mode=True) for maps in (wide, narrow))
    return result


@torch.no_grad()
def fit_narrow_hed(hed: Weights, widths: Sequence[int], pictures: Tensor, scale: float) -> Weights:
    """HED with `widths` channels in its stages, by the same method, for inputs that are `scale` times HED's.

    `pictures` are as HED takes them. The side outputs are fitted to HED's, and their enlarging and sum are kept.
    """

    def layer(name: str, channels: int = 1) -> list[Tensor]:
        if len(hed.blobs.get(name, ())) != 2 or len(hed.blobs[name][0]) < channels:
            raise CaffeCompatError(f"{hed.origin}: expected HED's weights, with {channels} or more filters in {name}")
        return [torch.tensor(blob) for blob in hed.blobs[name]]

    def fitted(name: str, inputs: Tensor, targets: Tensor, kernel: int) -> Tensor:
        filters = _least_squares_filters(inputs, _rows(targets), name, kernel)
        maps = functional.conv2d(inputs, filters, padding=kernel // 2)
        bias = (targets - maps).mean((0, 2, 3))
        result.blobs[name] = [filters.numpy(), bias.numpy()]
        return maps.add_(bias[:, None, None])

    wide, narrow = pictures, pictures * scale
    result = Weights({"new-score-weighting": [blob.numpy() for blob in layer("new-score-weighting")]}, hed.origin)
    result.blobs.update({name: blobs for name, blobs in hed.blobs.items() if name.startswith("upsample_")})
    for stage, (count, width) in enumerate(zip(VGG16_CONVOLUTIONS, widths, strict=True), 1):
        for name in (f"conv{stage}_{index + 1}" for index in range(count)):
            filters, bias = layer(name, width)
            wanted = functional.conv2d(wide, filters, bias.flatten(), padding=1)
            wide = wanted.relu()
            wanted = wanted[:, _spanning_channels(wide, width)]
            # HED's activations run into the thousands. At about 1, one learning rate suits all layers.
            narrow = fitted(name, narrow, wanted / wanted.std((0, 2, 3), keepdim=True).clamp(min=1e-6), 3).relu()
        filters, bias = layer(name := f"score-dsn{stage}")
        fitted(name, narrow, functional.conv2d(wide, filters, bias.flatten()), 1)
        wide, narrow = (functional.max_pool2d(maps, 2, ceil_mode=True) for maps in (wide, narrow))
    return result


def _rows(maps: Tensor) -> Tensor:
    """A row of centred channels for each pixel of a fixed sample."""
    rows = maps.movedim(1, -1).flatten(0, -2)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_MAX_ROWS]]
    return rows - rows.mean(0)


def _spanning_channels(maps: Tensor, count: int) -> list[int]:
    return list(qr(_rows(maps).numpy(), mode="r", pivoting=True)[1][:count].tolist())


def _least_squares_filters(inputs: Tensor, targets: Tensor, name: str, kernel: int = 3) -> Tensor:
    patches = _rows(functional.unfold(inputs, kernel, padding=kernel // 2))
    gram = (patches.T @ patches).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-9)
    solution: Tensor = torch.linalg.solve(gram, (patches.T @ targets).double()).float()
    explained = 1 - (patches @ solution - targets).square().sum() / targets.square().sum()
    logger.info("%s explains %.0f%% of the variance of the wide network's chosen channels", name, 100 * explained)
    return solution.T.reshape(targets.shape[1], -1, kernel, kernel)
