"""What `Detector` and `Segmenter` share: a network, and the sources of whatever it needs besides a frame."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from caffe_compat.backends.base import Precision
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import PathLike
from caffe_compat.inference.clips import Frame, find_clips
from caffe_compat.inference.flow_estimators import METHODS, open_flow
from caffe_compat.inference.frame_files import FlowFiles, MapFiles
from caffe_compat.inference.network import MapMaker, Maps, Network, at_network_size, map_inputs
from caffe_compat.inference.partners import MOST_SHOWINGS, partners
from caffe_compat.inference.preprocessing import Preprocessing
from caffe_compat.inference.shots import Shot, overlapped, readable, shots
from caffe_compat.media import Array, Flow, Picture
from caffe_compat.media.flow import DIS_METHODS, FlowEstimator
from caffe_compat.media.flow_files import read_flow
from caffe_compat.media.frame_pair import FLOWS, FramePair
from caffe_compat.media.images import ImageLike, as_picture
from caffe_compat.media.inputs import role_of
from caffe_compat.models import ModelSource, built_in_models

MAX_GAP = 30


class FrameModel(ABC):
    """What `Detector` and `Segmenter` share: their further options, calling them, and `stream`.

    Args:
        model, weights, device, precision: As for `Detector`.
        dialect: The fork that the prototxt was written for. Default: the one that the files show.
        blob: Another blob than the model's default output.
        resolution: The shorter side, in pixels, at which the network sees a frame. Results keep the frame's size.
        preprocessing: A `Preprocessing`, in place of the model's own.
        flow: In place of the model's own flow method: a name such as "dis-fine" or "raft", a flow network, a folder of
            flow files, or a function of two frames.
        flow_weights: The weights of a `flow` network.
        boundaries: In place of the model that makes a MOTION_BOUNDARY or THREE_EDGES input: another model, or a folder
            of maps.
        boundary_weights: The weights of a `boundaries` model.
        gap: In a clip, a model that finds motion compares each frame with the one so many frames on, up to 30.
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
        resolution: int | None = None,
        preprocessing: Preprocessing | None = None,
        flow: PathLike | FlowEstimator | None = None,
        flow_weights: PathLike | None = None,
        boundaries: PathLike | None = None,
        boundary_weights: PathLike | None = None,
        gap: int = 1,
    ) -> None:
        if not 1 <= gap <= MAX_GAP:
            raise CaffeCompatError(f"the gap is from 1 to {MAX_GAP} frames, not {gap}")
        self.gap = gap
        source = ModelSource.of(model, weights, dialect)
        self.network = Network(source, device, precision, blob, preprocessing, resolution)
        self._needs: set[str] = {need for need in self.network.needs if need != "maps"}
        self._map_files: MapFiles | None = None
        self._map_makers: list[MapMaker] = []
        self._flow_files: FlowFiles | None = None
        self._estimate: FlowEstimator | None = None
        self._open_boundaries(boundaries, boundary_weights, device, precision)
        self._open_flow(flow, flow_weights, device, precision)
        if gap > 1 and self.reach <= 1:
            raise CaffeCompatError("a gap is for a model that finds motion, from frames and not from files of flow")

    @property
    def device(self) -> str:
        return self.network.engine.device

    @property
    def needs_motion(self) -> bool:
        """Whether a frame's neighbours matter."""
        return bool(self._needs)

    @property
    def reach(self) -> int:
        """How many frames it looks at on either side. Files of flow or maps belong to the direct neighbours."""
        if not self.needs_motion:
            return 0
        return 1 if self.given_files else self.gap + MOST_SHOWINGS - 1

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
        """The (H, W) result for one picture.

        Args:
            image: A path, a PIL image, or an array: grey, RGB or RGBA, as uint8, uint16 or float in [0, 1].
            next_frame, previous_frame: Its neighbours, of the same size, for a model that looks at motion.
            flow: The float32 (H, W, 2) flow to the next frame, or its file, in place of an estimate.

        Raises:
            CaffeCompatError: A picture cannot be read, or a motion model gets no neighbour.
        """
        return self._result(*self._inputs_of_images(image, next_frame, previous_frame, flow))

    def stream(self, frames: PathLike | Iterable[ImageLike]) -> Iterator[Array]:
        """One result for each frame of a video, a folder, a glob or any iterable of pictures, with flat memory."""
        run: Iterable[Shot]
        if isinstance(frames, str | os.PathLike):
            run = (shot for clip in find_clips([frames]) for shot in shots(clip.frames(), clip, self.reach))
        else:
            # Copies, because we read ahead and a camera may fill one buffer again and again.
            own = (_frame(each.copy() if isinstance(each, np.ndarray) else each) for each in frames)
            run = shots(own, None, self.reach)
        return overlapped(self.process, run, self.device != "cpu")

    def process(self, shot: Shot) -> Array:
        """The result for a frame of a clip. Errors name the frame."""
        return self._on_shot(self._result, shot)

    @abstractmethod
    def _result(self, pair: FramePair, maps: Maps) -> Array: ...

    def _on_shot[Result](self, compute: Callable[[FramePair, Maps], Result], shot: Shot) -> Result:
        shot.frame.image  # noqa: B018 (its own errors name it already)
        chooses = self.reach > 1 and not shot.keeps_neighbours
        before, after = partners(shot, self.gap) if chooses else (shot.previous, shot.next)
        following = readable(after)
        looks_back = following is None or self._needs & {"previous_image", "backward_flow"}
        with located(shot.frame.origin):
            return compute(*self._inputs(shot, following, readable(before) if looks_back else None))

    def _inputs_of_images(
        self,
        image: ImageLike,
        next_frame: ImageLike | None,
        previous_frame: ImageLike | None,
        flow: Flow | PathLike | None,
    ) -> tuple[FramePair, Maps]:
        if flow is not None and "flow" not in self._needs:
            raise CaffeCompatError(f"{self.network.origin} takes no flow")
        given = (previous_frame, next_frame) if self.needs_motion else (None, None)
        earlier, later = (() if each is None else (_frame(each),) for each in given)
        if isinstance(flow, str | os.PathLike):
            flow = read_flow(flow)
        shot = Shot(_frame(image), earlier, later)
        return self._inputs(shot, later[0].image if later else None, earlier[0].image if earlier else None, flow)

    def _inputs(
        self, shot: Shot, following: Picture | None, previous: Picture | None, flow: Flow | None = None
    ) -> tuple[FramePair, Maps]:
        if flow is None and self._flow_files:
            flow = self._flow_files.read(shot)
        estimate = self._estimate or self.network.estimate
        pair = FramePair(shot.frame.image, following, previous, flow=flow, estimate=estimate)
        maps = {self._map_files.role: self._map_files.read(shot)} if self._map_files else {}
        for maker in self._map_makers:
            seen = at_network_size(pair, self.network.info, self.network.resolution)
            maps[maker.role] = maker(seen.with_estimator(self._estimate or maker.network.estimate))
        return pair, maps

    def _open_boundaries(
        self, choice: PathLike | None, weights: PathLike | None, device: str | None, precision: Precision
    ) -> None:
        inputs = map_inputs(self.network.info)
        if (choice or weights) and len(inputs) != 1:
            raise CaffeCompatError(f"{self.network.origin} has {len(inputs)} inputs for boundary maps, not one to fill")
        if choice and not weights and names_a_folder(choice):
            self._map_files = MapFiles(choice, role_of(inputs[0]))
            self._needs |= self._map_files.needs
            return
        self._map_makers = [MapMaker(each, choice, weights, device, precision) for each in inputs]
        self._needs.update(*(maker.needs for maker in self._map_makers))

    def _open_flow(
        self,
        choice: PathLike | FlowEstimator | None,
        weights: PathLike | None,
        device: str | None,
        precision: Precision,
    ) -> None:
        if (choice or weights) and self._needs.isdisjoint(FLOWS):
            raise CaffeCompatError(f"{self.network.origin} takes no flow; for motion boundaries use --model motion")
        if callable(choice):
            if weights:
                raise CaffeCompatError("a flow function takes no flow_weights")
            self._estimate = choice
        elif choice and not weights and names_a_folder(choice):
            self._flow_files = FlowFiles(choice)
        elif choice or weights:
            method = choice or self.network.info.flow
            self._estimate = open_flow(method, weights, None if method in DIS_METHODS else device, precision)


def names_a_folder(choice: PathLike) -> bool:
    """A built-in name stays one whatever folders lie about; ./NAME is the folder."""
    return Path(choice).is_dir() and choice not in METHODS and choice not in built_in_models()


def _frame(image: ImageLike) -> Frame:
    if isinstance(image, str | os.PathLike):
        return Frame(Path(image).stem, str(image), Path(image))
    return Frame("", "a frame", as_picture(image))
