"""The sample inputs that `fast` precision is calibrated and checked on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from caffe_compat.graph.free_axes import FreeAxes
from caffe_compat.media.images import read_image, resize
from caffe_compat.schema.signature import Blobs, Signature

Picture = NDArray[np.uint8]

_SIZE = (128, 192)
# `fast` must stay within 2% on any photo. The worst of many photos is about twice as far off as the samples are.
_MOST_DEVIATION = 0.008


class Samples(NamedTuple):
    calibrating: list[Blobs]
    # For the check.
    held_out: list[Blobs]


@dataclass(frozen=True)
class Calibration:
    """How pictures become a network's inputs."""

    # Gives a batch of one for a frame and the next, both RGB.
    prepare: Callable[[Signature, Picture, Picture], Blobs]
    # Tells this preparation from any other for the same model, for the cache.
    key: str = ""

    def samples(self, signature: Signature, free_axes: FreeAxes) -> Samples:
        """They are always the same, so a result never depends on which picture came first. Between them they span the
        contrast that photographs, screenshots and drawings have.
        """
        size = _SIZE if free_axes.takes(free_axes.picture_sized(_SIZE)) else next(iter(signature.inputs.values()))[2:]
        pictures = [resize(picture, *size) for picture in _pictures()]
        batches = {name: 1 if 0 in signature.free_axes[name] else shape[0] for name, shape in signature.inputs.items()}
        samples = (self.prepare(signature, *_with_next(picture)) for picture in pictures)
        inputs: list[Blobs] = [
            {name: np.asarray(each[name], np.float32).repeat(size, 0) for name, size in batches.items()}
            for each in samples
        ]
        return Samples(inputs[:3], inputs[3:])


@dataclass(frozen=True)
class Deviation:
    """How far results are from those that they should equal."""

    largest: float
    mean: float
    # The root mean square of the differences, as a share of that of the true values.
    relative: float

    @classmethod
    def between(cls, found: Iterable[NDArray[Any]], expected: Iterable[NDArray[Any]]) -> Deviation:
        """The worst over the outputs, on each measure."""
        measures = []
        for ours, theirs in zip(found, expected, strict=True):
            errors = np.nan_to_num(np.abs(ours - theirs.astype(np.float64)), nan=np.inf)
            size = np.square(theirs, dtype=np.float64).mean() + np.finfo(np.float32).tiny
            measures.append((errors.max(), errors.mean(), np.sqrt(np.square(errors).mean() / size)))
        return cls(*map(float, np.max(measures, axis=0)))

    @property
    def tolerable(self) -> bool:
        """Whether `fast` precision may be used."""
        return self.relative <= _MOST_DEVIATION

    def __str__(self) -> str:
        return f"{self.mean:.1e} on average and {self.largest:.1e} at most"


def _pictures() -> list[Picture]:
    photo = read_image(str(files("caffe_compat") / "sample.jpg"))
    whole = resize(photo, *_SIZE)
    harsh = np.clip((resize(photo, 2 * _SIZE[0], 2 * _SIZE[1])[::2, ::-2, ::-1] - whole.mean()) * 3 + 128, 0, 255)
    drawing, rng = np.full((*_SIZE, 3), 255, np.uint8), np.random.default_rng(0)
    for thickness in (-1, -1, -1, -1, -1, -1, 1, 1, 2, 2, 3, 3):
        corners = rng.integers(0, _SIZE[::-1], (3, 2))
        cv2.drawContours(drawing, [corners], 0, (rng.integers(0, 2, 3) * 255).tolist(), thickness)
    cv2.putText(drawing, "Caffe 0123", (8, 40), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (0, 0, 0), 2)
    top, left = (max((have - want) // 2, 0) for have, want in zip(photo.shape, _SIZE, strict=False))
    detail = photo[top : top + _SIZE[0], left : left + _SIZE[1]]
    dim = resize(photo.transpose(1, 0, 2).copy(), *_SIZE)[:, :, [1, 2, 0]] * 0.4 + 10
    return [np.ascontiguousarray(each, np.uint8) for each in (whole, harsh, drawing, detail, dim)]


def _with_next(frame: Picture) -> tuple[Picture, Picture]:
    """The next frame has the background shifted one way and a block in the middle another."""
    moved = np.roll(frame, (1, -3), (0, 1))
    block = tuple(slice(size // 3, -size // 3) for size in frame.shape[:2])
    moved[block] = np.roll(frame, (-4, 9), (0, 1))[block]
    return frame, moved
