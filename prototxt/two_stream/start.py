"""`python -m caffe_compat.prototxt.two_stream.start HED PICTURES FILE` writes what narrow streams start from."""

from pathlib import Path

import numpy as np
import typer

from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.converters.weights.stored import Weights, merged
from caffe_compat.data.augment import Augmenter
from caffe_compat.data.layouts import read_scenes
from caffe_compat.media.images import read_image
from caffe_compat.prototxt.blocks import HED_MEAN
from caffe_compat.prototxt.two_stream.networks import (
    DYNAMIC,
    FLOW_SCALE,
    FULL,
    PICTURE_SCALE,
    PRIOR_LOGIT,
    Build,
    narrow_build,
)
from caffe_compat.schema.messages import pb

_CROP = 160
# HED's logits come from a balanced loss, and are far too sure for the plain one.
_SOFTENING = 0.4


def narrowed_hed(file: Path, build: Build, source: str, split: str = "", crops: int = 64) -> Weights:
    """HED's weights at the width of `build`, fitted on crops of a data set's pictures unless they have it."""
    import torch

    from caffe_compat.studies.narrowing import fit_narrow_hed

    hed = read_weights(file)
    if build.widths != FULL.widths and len(hed.blobs.get("conv5_3", [()])[0]) == build.widths[-1]:
        return hed
    scenes, rng = read_scenes(source, split), np.random.default_rng(0)
    augmenter = Augmenter(pb.AugmentParameter(crop_size=_CROP))
    pictures = (read_image(scenes[index].image) for index in np.resize(rng.permutation(len(scenes)), crops))
    cut = np.stack([augmenter.draw(rng, picture.shape).picture(picture) for picture in pictures])
    batch = torch.tensor(cut[..., ::-1] - np.array(HED_MEAN, np.float32)).permute(0, 3, 1, 2)
    narrow = fit_narrow_hed(hed, build.widths, batch, PICTURE_SCALE)
    for name in () if build.balanced else (f"score-dsn{stage}" for stage in range(1, 6)):
        filters, bias = narrow.blobs[name]
        narrow.blobs[name] = [filters * _SOFTENING, bias * _SOFTENING + PRIOR_LOGIT]
    return narrow


def flow_differences(build: Build) -> Weights:
    """A first convolution for raw flow, which is large and smooth where the steps in it are small.

    Its filters are the differences of u and v across and down, each with both signs, so that the ReLU loses nothing.
    Each further eight respond only to larger steps, which lets the next layer level off.
    """
    count = build.widths[0]
    filters, bias = np.zeros((count, 2, 3, 3), np.float32), np.zeros(count, np.float32)
    for index in range(count):
        component, sign = index % 2, (-1) ** (index // 4)
        line = filters[index, component, :, 1] if index // 2 % 2 else filters[index, component, 1]
        line[:] = np.array([-1, 0, 1]) * sign / FLOW_SCALE
        bias[index] = -2 * (index // 8)
    return Weights({"conv1_1": [filters, bias]})


def main(hed: Path, pictures: Path, file: Path, width: float = 0.25) -> None:
    """The spatial stream from HED's weights, fitted on the data set PICTURES, and the dynamic one's first layer."""
    build = narrow_build(width)
    spatial = narrowed_hed(hed, build, str(pictures))
    write_weights(file, merged([spatial, flow_differences(build).prefixed(DYNAMIC)]))


if __name__ == "__main__":
    typer.run(main)
