"""A small data set with all four inputs, computed once and kept in the device's memory for many short trainings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.loader import Batch, Feed
from caffe_compat.data.scenes import Scene
from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.reading import require_size
from caffe_compat.files import atomic_path
from caffe_compat.media import Array
from caffe_compat.media.flow import dis_flow
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.images import read_image, read_labels, to_bytes
from caffe_compat.schema.definition import Definition
from caffe_compat.schema.messages import Message, pb
from caffe_compat.threads import in_threads

# Maps are kept as bytes, as `detect` writes them.
_UNITS = {"edges": 1 / 255, "motion": 1 / 255}


def labelled_scenes(source: str, split: str) -> list[Scene]:
    scenes = [scene for scene in read_scenes(source, split) if scene.classes or scene.objects]
    if not scenes:
        raise CaffeCompatError(f"{source}: the split {split!r} has no frame with a label map or a mask")
    return scenes


def write_arrays(
    path: Path, scenes: Sequence[Scene], edges: Callable[[Path], Array], motion: Callable[[Scene], Array]
) -> None:
    """One file with `data`, `edges`, `flow`, `motion` and `label`, each NCHW. A mask's objects are class 1."""
    edge_bytes = cache(lambda frame: to_bytes(edges(frame)))

    def arrays(scene: Scene) -> dict[str, Array]:
        following, previous = scene.next_image or scene.previous_image, scene.previous_image or scene.next_image
        if following is None or previous is None:
            raise CaffeCompatError(f"{scene.image}: has no neighbouring frame")
        image, truth = read_image(scene.image), scene.classes or scene.objects[0].path
        labels = require_size(read_labels(truth), truth, image, scene.image)
        planes: dict[str, Array] = {
            "data": image,
            "edges": np.dstack([edge_bytes(frame) for frame in (previous, scene.image, following)]),
            "flow": FramePair(image, read_image(following), estimate=dis_flow).flow.astype(np.float16),
            "motion": require_size(to_bytes(motion(scene)), Path("its motion boundaries"), image, scene.image),
            "label": labels.clip(0, 255 if scene.classes and not scene.motion else 1).astype(np.uint8),
        }
        return {name: np.atleast_3d(array).transpose(2, 0, 1) for name, array in planes.items()}

    rows = list(in_threads(arrays, scenes))
    for scene, row in zip(scenes, rows, strict=True):
        require_size(row["label"][0], scene.image, rows[0]["label"][0], scenes[0].image)
    stacks: dict[str, Any] = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
    with atomic_path(path) as draft:
        np.savez(draft, **stacks)


@cache
def load_array(path: Path, name: str, device: torch.device | str = "cpu", shrink: int = 1) -> Tensor:
    """One of a file's arrays, with its sides divided by `shrink`."""
    with np.load(path) as arrays:
        values = torch.from_numpy(arrays[name])
    if shrink > 1 and name == "label":
        values = functional.interpolate(values, [-(-side // shrink) for side in values.shape[2:]], mode="nearest-exact")
    elif shrink > 1:
        values = torch.cat([functional.avg_pool2d(part.float(), shrink, ceil_mode=True) for part in values.split(16)])
        values = values.half()
    return values.to(device)


class InMemoryFeed(Feed):
    """Batches of `arrays`, in place of a network's SceneData layer. Each epoch is shuffled by `seed`."""

    def __init__(self, arrays: Mapping[str, Tensor], info: Message, batch_size: int, seed: int = 0) -> None:
        super().__init__(Definition(pb.NetParameter()), pb.NetState(), arrays["data"].device)
        self.arrays, self.batch_size = arrays, batch_size
        self.shapes = {name: (batch_size, *array.shape[1:]) for name, array in arrays.items()}
        self._rows = self._shuffled(np.random.default_rng(seed))
        for each in (each for each in info.input if each.name in arrays):
            unit = _UNITS.get(each.name, 1)
            mean, scale = (torch.tensor(list(x), device=self.device) for x in (each.mean or [0], each.scale or [1]))
            self._normalization[each.name] = mean[:, None, None] / unit, scale[:, None, None] * unit

    def _shuffled(self, rng: np.random.Generator) -> Iterator[Tensor]:
        while True:  # so many epochs at a time that they make whole batches
            epochs = [rng.permutation(len(self.arrays["data"])) for _ in range(self.batch_size)]
            yield from torch.from_numpy(np.concatenate(epochs)).to(self.device).split(self.batch_size)

    def read(self) -> Batch:
        rows = next(self._rows)
        return {name: array.index_select(0, rows) for name, array in self.arrays.items()}

    def in_order(self) -> Iterator[Batch]:
        for parts in zip(*(array.split(self.batch_size) for array in self.arrays.values()), strict=True):
            yield self.prepare(dict(zip(self.arrays, parts, strict=True)))
