"""Flow and boundary maps that were worked out beforehand, a file for each frame."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, visible_files
from caffe_compat.inference.clips import InputClip
from caffe_compat.inference.shots import Shot
from caffe_compat.media import Array, Flow, size_text
from caffe_compat.media.flow_files import FLOW_SUFFIXES, read_flow
from caffe_compat.media.images import read_map


class FrameFiles:
    """Files are named as our commands name their outputs.

    If none is, and they number as many as the frames of a lone clip or one fewer, they are taken in natural order.
    """

    def __init__(self, folder: PathLike, suffixes: Sequence[str]) -> None:
        self.folder = Path(folder)
        found = visible_files(folder, suffixes, recursive=True)
        if not found:
            raise CaffeCompatError(f"{folder}: found no {' or '.join(suffixes)} files")
        # One kind only: programs often put a coloured .png beside each .flo file.
        self.suffix = min((path.suffix.lower() for path in found), key=suffixes.index)
        self.files = [path for path in found if path.suffix.lower() == self.suffix]
        self._by_name = {path.relative_to(folder).with_suffix("").as_posix(): path for path in self.files}
        self._in_order: dict[Path, bool] = {}

    def find(self, shot: Shot, step: int = 0) -> Path | None:
        """The file of a shot's frame, or with a `step` of -1 or 1 of its neighbour."""
        if shot.clip is None or not self._go_in_order(shot.clip):
            return self._by_name.get(shot.at(step).name)
        index = shot.frame.number + step
        return self.files[index] if index < len(self.files) else None

    def require(self, shot: Shot, step: int = 0) -> Path:
        if not shot.at(step).name:
            raise CaffeCompatError(f"the files in {self.folder} can only be matched with frames that are files too")
        if path := self.find(shot, step):
            return path
        raise CaffeCompatError(f"{self.folder} has no {shot.at(step).name}{self.suffix}")

    def _go_in_order(self, clip: InputClip) -> bool:
        if clip.files[0] not in self._in_order:
            names = [clip.frame_name(0), clip.frame_name(1)] if clip.is_video else clip.names
            unnamed = clip.alone and self._by_name.keys().isdisjoint(names)
            self._in_order[clip.files[0]] = unnamed and (clip.count() or 0) - len(self.files) in (0, 1)
        return self._in_order[clip.files[0]]

    def _check_size(self, path: Path, values: Array, shot: Shot) -> Array:
        if values.shape[:2] != shot.frame.image.shape[:2]:
            raise CaffeCompatError(f"{path} is {size_text(values)}, but the frame is {size_text(shot.frame.image)}")
        return values


class FlowFiles(FrameFiles):
    def __init__(self, folder: PathLike) -> None:
        super().__init__(folder, FLOW_SUFFIXES)

    def read(self, shot: Shot) -> Flow | None:
        """None for a last frame without a file: nothing follows it."""
        path = self.find(shot) if shot.previous and not shot.next else self.require(shot)
        return None if path is None else self._check_size(path, read_flow(path), shot)


class MapFiles(FrameFiles):
    """For an input of the role MOTION_BOUNDARY or THREE_EDGES."""

    def __init__(self, folder: PathLike, role: str) -> None:
        super().__init__(folder, (".npy", ".png", ".tif", ".tiff", ".pgm", ".jpg"))
        self.role = role
        self.needs = {"previous_image", "next_image"} if role == "THREE_EDGES" else set()

    def read(self, shot: Shot) -> Array:
        if self.needs and not (shot.previous or shot.next):
            raise CaffeCompatError("this model needs the edges of neighbouring frames, so one picture is not enough")
        steps = [-1 if shot.previous else 1, 0, 1 if shot.next else -1] if self.needs else [0]
        paths = [self.require(shot, step) for step in steps]
        return np.dstack([self._check_size(path, read_map(path), shot) for path in paths])
