"""A frame with its next or previous frame, and the flow between them."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.media import Array, Flow, Picture, size_text
from caffe_compat.media.flow import FlowEstimator, check_frames, dis_flow, resize_flow
from caffe_compat.media.images import resize
from caffe_compat.threads import keeps_to_one_core

# From which frame to which, counted from this one.
FLOWS = {"flow": (0, 1), "reverse_flow": (1, 0), "backward_flow": (0, -1)}


class FramePair:
    """A frame and the next one, and for models that look back the previous one too.

    Flow that is not given is estimated once, on first use. A missing neighbour is replaced by the other one, so the
    last frame of a video is paired with the frame before it.
    """

    def __init__(
        self,
        image: Picture,
        next_image: Picture | None = None,
        previous_image: Picture | None = None,
        *,
        flow: Flow | None = None,
        reverse_flow: Flow | None = None,
        backward_flow: Flow | None = None,
        estimate: FlowEstimator = dis_flow,
    ) -> None:
        self.image, self.estimate = image, estimate
        # Models that feed each other share a pair at their size, and with it the flow and the cues.
        self._resized: FramePair | None = None
        self.cues: Array | None = None
        self._frames = {
            step: frame for step, frame in ((-1, previous_image), (0, image), (1, next_image)) if frame is not None
        }
        for step in self._frames.keys() - {0}:
            check_frames(image, self._frames[step])
        given = zip(FLOWS.values(), (flow, reverse_flow, backward_flow), strict=True)
        self._flows = {steps: np.ascontiguousarray(field, np.float32) for steps, field in given if field is not None}
        for field in self._flows.values():
            if field.shape != (*image.shape[:2], 2):
                raise CaffeCompatError(f"flow of shape {field.shape} does not fit a frame of {size_text(image)}")

    @property
    def next_image(self) -> Picture:
        return self._frames[self._side(1)]

    @property
    def previous_image(self) -> Picture:
        return self._frames[self._side(-1)]

    @property
    def flow(self) -> Flow:
        """From this frame to the next."""
        return self._flow(self._steps("flow"))

    @property
    def reverse_flow(self) -> Flow:
        """From the next frame to this one."""
        return self._flow(self._steps("reverse_flow"))

    @property
    def backward_flow(self) -> Flow:
        """From this frame to the previous one."""
        return self._flow(self._steps("backward_flow"))

    def estimate_together(self, needs: Iterable[str]) -> None:
        """Estimate the flows among `needs` side by side. One DIS search alone makes poor use of a second core."""
        missing = list({self._steps(name) for name in needs if name in FLOWS} - self._flows.keys())
        if len(missing) > 1 and not keeps_to_one_core.get():
            with ThreadPoolExecutor(len(missing) - 1) as pool:
                others = pool.map(self._flow, missing[1:])
                self._flow(missing[0])
                list(others)

    def resized(self, height: int, width: int) -> FramePair:
        if self.image.shape[:2] == (height, width):
            return self
        if self._resized is None or self._resized.image.shape[:2] != (height, width):
            frames = {step: resize(frame, height, width) for step, frame in self._frames.items()}
            self._resized = pair = FramePair(frames[0], frames.get(1), frames.get(-1), estimate=self.estimate)
            pair._flows = {steps: resize_flow(field, height, width) for steps, field in self._flows.items()}
        return self._resized

    def with_estimator(self, estimate: FlowEstimator) -> FramePair:
        """The same frames and the flow known so far, for a model that estimates the rest in its own way."""
        if estimate is self.estimate:
            return self
        pair = FramePair(self.image, self._frames.get(1), self._frames.get(-1), estimate=estimate)
        pair._flows = dict(self._flows)
        return pair

    def _side(self, step: int) -> int:
        if len(self._frames) == 1:
            raise CaffeCompatError(
                "this model finds motion, so one picture is not enough: give it two or more frames, or a video"
            )
        return step if step in self._frames else -step

    def _steps(self, name: str) -> tuple[int, int]:
        start, end = FLOWS[name]
        return (start, end) if (start, end) in self._flows else (self._side(start), self._side(end))

    def _flow(self, steps: tuple[int, int]) -> Flow:
        if steps not in self._flows:
            self._flows[steps] = self.estimate(self._frames[steps[0]], self._frames[steps[1]])
        return self._flows[steps]
