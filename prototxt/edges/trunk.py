"""`python -m caffe_compat.prototxt.edges.trunk PHOTOS FILE` writes ImageNet's weights as `edges` needs them.

They were trained with ReLU6, which stock Caffe lacks. ReLU in its place distorts their features, so each block's last
convolution is fitted again, to give what it gave before.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import typer
from torch import Tensor

from caffe_compat.converters.weights.fitting import apply_weights, weighted_layers, weights_of
from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import visible_files
from caffe_compat.media.images import IMAGE_SUFFIXES, read_image, resize
from caffe_compat.models import fetch
from caffe_compat.net import Net
from caffe_compat.prototxt.blocks import efficientnet_lite0, imagenet_blob
from caffe_compat.prototxt.draft import Draft
from caffe_compat.schema.definition import define
from caffe_compat.schema.messages import pb
from caffe_compat.schema.text import parse_text

IMAGENET = pb.WeightsDownload(
    url=[
        "https://huggingface.co/timm/efficientnet_lite0.ra_in1k/resolve/29046ba6cc39eacfd5c7e6ffc1ae6188cfaa7609/model.safetensors"
    ],
    sha256="96c33bc4ce15e6f834b0f7da41d4bae33547fff1e88e0ba1e812a148693d5dd4",
)
_SIDE, _PICTURES, _RIDGE = 224, 32, 0.03


def trunk_net(weights: Weights, activation: str) -> Net:
    draft = Draft("trunk")
    draft.add("data", "Input", shape=[{"dim": [1, 3, _SIDE, _SIDE]}])
    efficientnet_lite0(draft, activation=activation)
    net = Net(define(parse_text(str(draft), pb.NetParameter, "trunk"), "trunk", None))
    apply_weights(net, weights, partial=True)
    return net


class _Block(NamedTuple):
    """The names of its three convolutions, each with its normalisation, and of its output."""

    widening: str
    widening_norm: str
    depthwise: str
    depthwise_norm: str
    projection: str
    projection_norm: str
    top: str


def _blocks(net: Net) -> list[_Block]:
    def block(prefix: str) -> _Block:
        names = [prefix + name for name in ("conv_pw", "bn1", "conv_dw", "bn2", "conv_pwl", "bn3")]
        return _Block._make([*names, f"{prefix}sum" if f"{prefix}sum" in net.shapes else names[4]])

    first = (f"blocks.0.0.{name}" for name in ("conv_dw", "bn1", "conv_pw", "bn2", "conv_pw"))
    later = (name.removesuffix("conv_pwl") for name in weighted_layers(net) if name.endswith("conv_pwl"))
    return [_Block("conv_stem", "bn1", *first), *map(block, later)]


def _rows(maps: Tensor) -> Tensor:
    return maps.movedim(1, -1).flatten(0, -2)


def _revive_dead_channels(net: Net, block: _Block, pictures: Tensor) -> None:
    """A dead channel has next to no variance, so it could blow up in training.

    It becomes a copy of a much clipped one that gives only the excess over 6, which the fit can then take off. If too
    few are clipped, the excess over 1 at least differs from the original.
    """
    layers = weighted_layers(net)
    filters = layers[block.projection].blobs[0][:, :, 0, 0]
    variances = torch.minimum(layers[block.widening_norm].blobs[1], layers[block.depthwise_norm].blobs[1])
    dead = (variances < 1e-4).nonzero()[:, 0]
    excess = (_rows(net.run({"data": pictures}, [block.depthwise])[block.depthwise]) - 6).relu().std(0)
    copied = (excess * filters.norm(dim=0)).index_fill(0, dead, -1).argsort(descending=True)[: len(dead)]
    for name in (block.widening, block.widening_norm, block.depthwise, block.depthwise_norm):
        for blob in [*layers[name].blobs, *(layers[f"{name}_scale"].blobs if "bn" in name else ())]:
            if len(blob) == len(variances):
                blob[dead] = blob[copied]
    shifts = layers[f"{block.depthwise_norm}_scale"].blobs[1]
    shifts[dead] -= torch.where(excess[copied] > 0.05, 6, 1)
    filters[:, dead] = 0


def _refit_projection(net: Net, block: _Block, pictures: Tensor, wanted: Tensor) -> None:
    """By ridge regression."""
    layers, found = weighted_layers(net), net.run({"data": pictures}, [block.depthwise, block.top])
    inputs, errors = _rows(found[block.depthwise]), _rows(wanted - found[block.top])
    means = inputs.mean(0)
    gram = (inputs := inputs - means).T @ inputs
    gram.diagonal().add_(_RIDGE * gram.diagonal().median())
    change = torch.linalg.solve(gram, inputs.T @ errors).T
    mean, variance, _ = layers[block.projection_norm].blobs
    gain = layers[f"{block.projection_norm}_scale"].blobs[0] / (variance + 1e-5).sqrt()
    layers[block.projection].blobs[0][:, :, 0, 0] += change / gain[:, None]
    mean -= (errors.mean(0) - change @ means) / gain


@torch.no_grad()
def without_relu6(weights: Weights, pictures: Tensor) -> Weights:
    net = trunk_net(weights, "ReLU")
    blocks = _blocks(net)
    wanted = trunk_net(weights, "ReLU6").run({"data": pictures}, [block.top for block in blocks])
    for block in blocks:
        _revive_dead_channels(net, block, pictures[:8])
        _refit_projection(net, block, pictures, wanted[block.top])
    return weights_of(net)


def imagenet_weights(folder: Path) -> Weights:
    fetch(IMAGENET, path := folder / "imagenet.safetensors")
    return read_weights(path)


def picture_batch(paths: list[Path]) -> Tensor:
    return torch.tensor(np.stack([imagenet_blob(resize(read_image(path), _SIDE, _SIDE)) for path in paths]))


def main(photos: Path, file: Path) -> None:
    if not (paths := visible_files(photos, IMAGE_SUFFIXES, recursive=True)):
        raise CaffeCompatError(f"{photos}: it has no pictures")
    chosen = paths[:: max(len(paths) // _PICTURES, 1)][:_PICTURES]
    write_weights(file, without_relu6(imagenet_weights(file.parent), picture_batch(chosen)))


if __name__ == "__main__":
    typer.run(main)
