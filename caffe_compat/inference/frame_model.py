"""What `Detector` and `Segmenter` share: a network, and the sources of whatever it needs besides a frame."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import PathLike
from caffe_compat.inference.clips import Frame, find_clips
from caffe_compat.inference.engine import Precision
from caffe_compat.inference.flow_estimators import METHODS, open_flow
from caffe_compat.inference.network import MapMaker, Maps, Network, as_seen, map_inputs, map_model
from caffe_compat.inference.preprocessing import Preprocessing
from caffe_compat.inference.shots import FrameFiles, Shot, overlapped, readable, shots
from caffe_compat.media import Array, Flow, Picture, size_text
from caffe_compat.media.flow import DIS_METHODS, FlowEstimator
from caffe_compat.media.flow_files import FLOW_SUFFIXES, read_flow
from caffe_compat.media.images import ImageLike, as_picture, read_map
from caffe_compat.media.inputs import role_of
from caffe_compat.media.moment import Moment
from caffe_compat.models import ModelSource, built_in_models

_FLOWS = {"flow", "reverse_flow", "backward_flow"}


class FrameModel(ABC):
    """`model` is a built-in name, a prototxt or an ONNX file. One instance may be used from several threads.

    `flow` replaces the model's own flow method: a name such as "dis-fine" or "raft", a flow network with its
    `flow_weights`, a folder of flow files, or a function of two frames. `boundaries` likewise replaces the model
    that makes a MOTION_BOUNDARY or THREE_EDGES input: another model, with `boundary_weights`, or a folder of maps.
    """

    def __init__(
        self,
        model: PathLike | ModelSource,
        weights: PathLike | None = None,
        device: str | None = None,
        precision: Precision = "exact",
        *,
        dialect: str | None = None,
        blob: str | None = None,
        preprocessing: Preprocessing | None = None,
        flow: PathLike | FlowEstimator | None = None,
        flow_weights: PathLike | None = None,
        boundaries: PathLike | None = None,
        boundary_weights: PathLike | None = None,
    ) -> None:
        if precision not in ("exact", "fast"):
            raise CaffeCompatError(f"the precision is 'exact' or 'fast', not {precision!r}")
        source = model if isinstance(model, ModelSource) else ModelSource.find(model, weights, dialect)
        self.network = Network(source, device, precision, blob, preprocessing)
        self._needs: set[str] = set(self.network.needs) - {"maps"}
        self._open_boundaries(boundaries, boundary_weights, device, precision)
        self._open_flow(flow, flow_weights, device, precision)

    @property
    def device(self) -> str:
        return self.network.engine.device

    @property
    def needs_motion(self) -> bool:
        """Whether a frame's neighbours matter."""
        return bool(self._needs)

    @property
    def given_files(self) -> list[Path]:
        """The flow files and maps that are read along with the frames."""
        return [path for each in (self._flow_files, self._map_files) if each for path in each.files]

    def __call__(
        self,
        image: ImageLike,
        next_frame: ImageLike | None = None,
        previous_frame: ImageLike | None = None,
        *,
        flow: Flow | PathLike | None = None,
    ) -> Array:
        """The (H, W) result for a path, a PIL image or an RGB uint8 array. `flow` runs to the next frame."""
        if flow is not None and "flow" not in self._needs:
            raise CaffeCompatError(f"{self.network.origin} takes no flow")
        previous, following = (None if each is None else _frame(each) for each in (previous_frame, next_frame))
        shot = Shot(_frame(image), previous, following)
        if isinstance(flow, str | os.PathLike):
            flow = read_flow(flow)
        pictures = (each.image if each and self.needs_motion else None for each in (following, previous))
        return self._process(shot, *pictures, flow=None if flow is None else np.ascontiguousarray(flow, np.float32))

    def stream(self, frames: PathLike | Iterable[ImageLike]) -> Iterator[Array]:
        """One result for each frame of a video, a folder, a glob or any iterable of pictures, with flat memory."""
        if isinstance(frames, str | os.PathLike):
            run = (shot for clip in find_clips([frames]) for shot in shots(clip.frames(), clip, self.needs_motion))
        else:
            # Copies, because we read ahead and a camera may fill one buffer again and again.
            own = (_frame(each.copy() if isinstance(each, np.ndarray) else each) for each in frames)
            run = (shot for shot in shots(own, None, self.needs_motion))
        return overlapped(self.process, run, self.device != "cpu")

    def process(self, shot: Shot) -> Array:
        """The result for a frame of a clip. Errors name the frame."""
        shot.frame.image  # noqa: B018 (its own errors name it already)
        following = readable(shot.next)
        looks_back = following is None or self._needs & {"previous_image", "backward_flow"}
        with located(shot.frame.origin):
            return self._process(shot, following, readable(shot.previous) if looks_back else None)

    @abstractmethod
    def _result(self, moment: Moment, maps: Maps) -> Array: ...

    def _process(
        self, shot: Shot, following: Picture | None, previous: Picture | None, flow: Flow | None = None
    ) -> Array:
        if flow is None and self._flow_files:
            # Nothing follows the last frame, so there may be no file for it.
            is_last = shot.next is None and shot.previous is not None
            path = self._flow_files.find(shot) if is_last else self._flow_files.require(shot)
            flow = read_flow(path) if path else None
        moment = Moment(
            shot.frame.image, following, previous, flow=flow, estimate=self._estimate or self.network.estimate
        )
        seen = as_seen(moment, self.network.info) if self._map_makers else moment
        maps = {
            maker.role: maker(seen if self._estimate else seen.with_estimator(maker.network.estimate))
            for maker in self._map_makers
        }
        if self._map_files:
            maps = {
                role_of(each): _read_maps(self._map_files, shot, role_of(each))
                for each in map_inputs(self.network.info)
            }
        return self._result(moment, maps)

    def _open_boundaries(
        self, choice: PathLike | None, weights: PathLike | None, device: str | None, precision: Precision
    ) -> None:
        self._map_files: FrameFiles | None = None
        self._map_makers: list[MapMaker] = []
        inputs = map_inputs(self.network.info)
        if (choice or weights) and len(inputs) != 1:
            raise CaffeCompatError(f"{self.network.origin} has {len(inputs)} inputs for boundary maps, not one to fill")
        if choice and not weights and Path(choice).is_dir() and choice not in built_in_models():
            self._map_files = FrameFiles(choice, (".npy", ".png", ".tif", ".tiff", ".pgm", ".jpg"))
            self._needs |= {"neighbours"} if role_of(inputs[0]) == "THREE_EDGES" else set()
            return
        for each in inputs:
            maker = MapMaker(each, ModelSource.find(choice or map_model(each), weights), device, precision)
            self._map_makers.append(maker)
            self._needs |= maker.needs

    def _open_flow(
        self,
        choice: PathLike | FlowEstimator | None,
        weights: PathLike | None,
        device: str | None,
        precision: Precision,
    ) -> None:
        self._flow_files: FrameFiles | None = None
        self._estimate: FlowEstimator | None = None
        if (choice or weights) and not self._needs & _FLOWS:
            raise CaffeCompatError(f"{self.network.origin} takes no flow; for motion boundaries use --model motion")
        if callable(choice):
            self._estimate = choice
        elif choice and not weights and Path(choice).is_dir() and choice not in METHODS:
            self._flow_files = FrameFiles(choice, FLOW_SUFFIXES)
        elif choice or weights:
            method = choice or self.network.info.flow
            self._estimate = open_flow(method, weights, None if method in DIS_METHODS else device, precision)


def _frame(image: ImageLike) -> Frame:
    if isinstance(image, str | os.PathLike):
        return Frame(Path(image).stem, str(image), Path(image))
    return Frame("file for an unnamed frame", "a frame", as_picture(image))


def _read_maps(files: FrameFiles, shot: Shot, role: str) -> Array:
    steps = [0]
    if role == "THREE_EDGES":
        steps = [-1 if shot.previous else 1, 0, 1 if shot.next else -1]
        if not (shot.previous or shot.next):
            raise CaffeCompatError("this model needs the edges of neighbouring frames, so one picture is not enough")
    maps = []
    for path in (files.require(shot, step) for step in steps):
        maps.append(read_map(path))
        if maps[-1].shape != shot.frame.image.shape[:2]:
            raise CaffeCompatError(f"{path} is {size_text(maps[-1])}, but the frame is {size_text(shot.frame.image)}")
    return np.dstack(maps)
