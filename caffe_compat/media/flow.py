"""Classical optical flow, and the cues for motion boundaries that follow from a flow."""

from collections.abc import Callable
from functools import lru_cache

import cv2
import numpy as np

from caffe_compat.errors import CaffeCompatError, suggest
from caffe_compat.media import Array, Flow, Map, Picture, size_text
from caffe_compat.media.images import resize

FlowEstimator = Callable[[Picture, Picture], Flow]

# Finest pyramid level, patch stride, descent steps and refinement steps. "dis" is OpenCV's medium preset and
# "dis-coarse" its fast one.
_OPENCV_SETTINGS = {
    "dis-coarse": (2, 4, 16, 5),
    "dis-fast": (1, 4, 12, 3),
    "dis": (1, 3, 25, 5),
    "dis-fine": (0, 3, 25, 5),
}
# For each method, what sets its results apart in a cache.
DIS_METHODS: dict[str, object] = {**_OPENCV_SETTINGS, "dis-newton": "newton"}
_DIS_SMALLEST_SIDE = 48  # OpenCV's DIS reads out of bounds, and can crash, on pictures under 32 pixels high
_KEPT_PIXELS = 1920 * 1088  # the buffers for larger frames are given back
_LONGEST_SIDE = 32766  # OpenCV warps with 16-bit coordinates


def dis_flow(first: Picture, second: Picture, method: str = "dis") -> Flow:
    """Flow from `first` to `second` by dense inverse search (Kroeger et al. 2016). Safe in several threads."""
    if method not in DIS_METHODS:
        raise CaffeCompatError(f"unknown flow method {method!r}.{suggest(method, DIS_METHODS)}")
    check_frames(first, second)
    height, width = first.shape[:2]
    below, right = max(0, _DIS_SMALLEST_SIDE - height), max(0, _DIS_SMALLEST_SIDE - width)
    greys = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) if frame.ndim == 3 else frame for frame in (first, second)]
    greys = [cv2.copyMakeBorder(grey, 0, below, 0, right, cv2.BORDER_REPLICATE) for grey in greys]
    if method in _OPENCV_SETTINGS:
        flow = _opencv_flow(greys[0], greys[1], method)
    else:
        from caffe_compat.media.patch_flow import patch_flow  # numba is slow to import

        flow = patch_flow(*greys)
    return np.ascontiguousarray(flow[:height, :width])


def _opencv_flow(first: Array, second: Array, method: str) -> Flow:
    finest, stride, descents, refinements = _OPENCV_SETTINGS[method]
    idle = _idle_searches(method, *first.shape) if first.size <= _KEPT_PIXELS else []
    try:
        search = idle.pop()
    except IndexError:
        search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    search.setFinestScale(finest)
    search.setPatchStride(stride)
    search.setGradientDescentIterations(descents)
    search.setVariationalRefinementIterations(refinements)
    flow = search.calc(first, second, None)  # type: ignore[call-overload]
    idle.append(search)
    return np.asarray(flow)


@lru_cache(maxsize=2)
def _idle_searches(method: str, height: int, width: int) -> list[cv2.DISOpticalFlow]:
    """A search serves one thread at a time. Its buffers are worth keeping: fresh ones cost a fifth more time."""
    return []


def check_frames(first: Array, second: Array) -> None:
    if first.shape[:2] != second.shape[:2]:
        raise CaffeCompatError(f"neighbouring frames differ in size: {size_text(first)} and {size_text(second)}")
    if max(first.shape[:2]) > _LONGEST_SIDE:
        raise CaffeCompatError(f"a frame of {size_text(first)} is over the limit of {_LONGEST_SIDE:,} pixels a side")


def resize_flow(flow: Flow, height: int, width: int) -> Flow:
    """The flow of the same frames at another size: the vectors are scaled with the picture."""
    if flow.shape[:2] == (height, width):
        return flow
    stretch = np.diag([width / flow.shape[1], height / flow.shape[0]])
    return np.asarray(cv2.transform(resize(flow, height, width), stretch), np.float32)


def warp(target: Array, flow: Flow) -> Array:
    """`target` pulled back along the flow: result(p) = target(p + flow(p)), bilinear, with the border repeated."""
    places = _pixel_grid(*flow.shape[:2]) + flow
    cv2.patchNaNs(places, 0)
    return cv2.remap(target, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def flow_gradient(flow: Flow) -> Map:
    """sqrt(ux² + uy² + vx² + vy²) by central differences, one-sided at the border. NaN beside unknown flow."""
    across = cv2.Sobel(flow, cv2.CV_32F, 1, 0, ksize=1, scale=0.5, borderType=cv2.BORDER_REPLICATE)
    down = cv2.Sobel(flow, cv2.CV_32F, 0, 1, ksize=1, scale=0.5, borderType=cv2.BORDER_REPLICATE)
    across[:, [0, -1]] *= 2
    down[[0, -1]] *= 2
    squares = np.square(across, out=across)
    squares += np.square(down, out=down)
    return _root_of_sum(squares)


def warping_error(image: Picture, warped: Picture) -> Map:
    """The mean absolute difference over the colours, 0 to 255, between a frame and its neighbour after `warp`."""
    red, green, blue = cv2.split(cv2.absdiff(image, warped))
    total = cv2.add(cv2.add(red, green, dtype=cv2.CV_16U), blue, dtype=cv2.CV_16U)
    return np.multiply(total, np.float32(1 / 3), dtype=np.float32)


def consistency_error(flow: Flow, reverse_flow: Flow) -> Map:
    """How many pixels from its start a point ends after going along `flow` and back along `reverse_flow`."""
    return flow_length(flow + warp(reverse_flow, flow))


def flow_length(flow: Flow) -> Map:
    return _root_of_sum(np.square(flow))


def _root_of_sum(squares: Array) -> Map:
    lengths: Map = np.sqrt(squares[..., 0] + squares[..., 1])  # far quicker than summing over so short an axis
    return lengths


@lru_cache(maxsize=2)
def _pixel_grid(height: int, width: int) -> Flow:
    return np.dstack(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))
