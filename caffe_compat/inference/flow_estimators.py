"""Flow by name: DIS, RAFT, or any network with two pictures in and two channels out, such as FlowNet."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from caffe_compat.backends.base import Precision
from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.files import PathLike
from caffe_compat.inference.network import Network, UnsuitableModel
from caffe_compat.media import Flow, Picture
from caffe_compat.media.flow import DIS_METHODS, FlowEstimator, dis_flow
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.models import ModelSource, built_in_models

RAFT_SIZES = {"raft": "large", "raft-large": "large", "raft-small": "small"}
METHODS = (*DIS_METHODS, *RAFT_SIZES)


def open_flow(
    method: PathLike = "dis",
    weights: PathLike | None = None,
    device: str | None = None,
    precision: Precision = "exact",
    **model_options: Any,
) -> FlowEstimator:
    """A function from two RGB frames to the flow between them.

    `method` is one of `METHODS`, or a network, for which `model_options` go to `ModelSource.find`.
    """
    name = str(method).lower()
    if name not in METHODS:
        if not Path(method).is_file() and name not in built_in_models():
            hint = suggest(name, METHODS) or f" The methods are {listing(METHODS, len(METHODS))}."
            raise CaffeCompatError(f"{method}: no such flow method or file.{hint}")
        return NetworkFlow(ModelSource.find(method, weights, **model_options), device, precision)

    if given := [option for option, value in model_options.items() if value]:
        raise CaffeCompatError(f"{name} is no Caffe network, so it takes no {given[0].replace('_', ' ')}")
    if name in RAFT_SIZES:
        from caffe_compat.inference.raft import Raft

        return Raft(RAFT_SIZES[name], None if weights is None else Path(weights), device, precision == "fast")
    if weights is not None:
        raise CaffeCompatError(f"{name} takes no weights; name the network that {weights} belongs to")
    if device not in (None, "cpu"):
        raise CaffeCompatError(f"{name} runs on the CPU only, not on {device}; raft and flow networks can use a GPU")
    return partial(dis_flow, method=name)


class NetworkFlow:
    """The network's output is read as pixels of its input, however coarse its grid."""

    def __init__(self, source: ModelSource, device: str | None, precision: Precision) -> None:
        self.network = Network(source, device, precision)
        if self.network.needs != {"next_image"}:
            raise CaffeCompatError(f"{source.path}: a flow network takes two pictures and nothing else")

    def __call__(self, first: Picture, second: Picture) -> Flow:
        network, (height, width) = self.network, first.shape[:2]
        output = network.run(FramePair(first, second))
        if (count := len(output.values)) != 2:
            raise UnsuitableModel(f"{network.origin}: flow has 2 channels, but {network.output!r} has {count}")
        stretches = width / output.input_size[1], height / output.input_size[0]
        planes = zip(output.values, stretches, strict=True)
        return np.dstack([output.resized(plane, height, width) * np.float32(by) for plane, by in planes])
