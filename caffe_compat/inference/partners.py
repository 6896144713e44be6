"""Which frames of a clip a frame is compared with: none across a cut, and none that only repeats it."""

from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice, pairwise

import cv2
import numpy as np

from caffe_compat.inference.clips import Frame
from caffe_compat.inference.shots import Shot, readable
from caffe_compat.media import Map, Picture
from caffe_compat.media.flow import dis_flow, warp

# Rate conversion shows a frame at most this often. A longer run is a scene that stands still.
MOST_SHOWINGS = 4
# In grey levels of a thumbnail: the most that compression changes any pixel, and the least that a cut changes the mean.
_NOISE, _CUT_CHANGE = 24, 8
# Neighbours in DAVIS's training videos agree by 0.45 or more, and frames of two videos by 0.2 at most.
_LEAST_AGREEMENT = 0.3
# Detail is clipped, so that a logo that outlasts a cut counts for little.
_STRONGEST_DETAIL = 3
_SMALLEST_PICTURE = 16


def partners(shot: Shot, gap: int = 1) -> tuple[Frame | None, Frame | None]:
    """The frames that serve as the previous and the next one, `gap` frames away where the scene is long enough."""
    noise = _repeat_noise(shot)
    earlier, later = (
        list(islice(dropwhile(lambda each: _change(shot.frame, each) <= noise, _same_scene(shot.frame, side)), gap))
        for side in (shot.earlier, shot.later)
    )
    if not (earlier or later):
        return shot.previous, shot.next
    farthest = max(len(earlier), len(later))
    return earlier[-1] if len(earlier) == farthest else None, later[-1] if len(later) == farthest else None


def is_cut(first: Picture, second: Picture) -> bool:
    """For thumbnails: whether they differ much, and flow cannot bring their fine detail into agreement."""
    if cv2.absdiff(first, second).mean() < _CUT_CHANGE:
        return False
    # A letterbox outlasts a cut.
    left, top, width, height = cv2.boundingRect((np.maximum(first, second).max(2) > _NOISE).astype(np.uint8))
    if min(width, height) > _SMALLEST_PICTURE:
        first, second = (each[top + 1 : top + height - 1, left + 1 : left + width - 1] for each in (first, second))
    if _agreement(first, second) > _LEAST_AGREEMENT:
        return False
    return _agreement(first, warp(second, dis_flow(first, second))) < _LEAST_AGREEMENT


def _same_scene(frame: Frame, side: Sequence[Frame]) -> Iterator[Frame]:
    for each in side:
        image = readable(each)
        # Another size is an error for the model to report.
        if image is None or (image.shape == frame.image.shape and is_cut(frame.thumbnail, each.thumbnail)):
            return
        yield (frame := each)


def _repeat_noise(shot: Shot) -> int:
    """How much the frame's repeats differ from it, or -1 if it has none. All other frames differ far more."""
    beside = (each for each in (*shot.earlier[:1], *shot.later[:1]) if readable(each) is not None)
    if all(_change(shot.frame, each) > _NOISE for each in beside):
        return -1
    sides = (_same_scene(shot.frame, side[:MOST_SHOWINGS]) for side in (shot.earlier, shot.later))
    changes = sorted(_change(shot.frame, each) for side in sides for each in side)[:MOST_SHOWINGS]
    jumps = (small for small, large in pairwise(changes) if large > 3 * small + 4)
    return next((small for small in jumps if small <= _NOISE), -1)


def _change(first: Frame, second: Frame) -> int:
    return int(cv2.absdiff(first.thumbnail, second.thumbnail).max())


def _agreement(first: Picture, second: Picture) -> float:
    one, other = _detail(first), _detail(second)
    return float((one * other).sum() / (np.linalg.norm(one) * np.linalg.norm(other) + 1))


def _detail(picture: Picture) -> Map:
    grey = cv2.cvtColor(picture.astype(np.float32), cv2.COLOR_RGB2GRAY)
    detail: Map = np.clip(grey - cv2.GaussianBlur(grey, (0, 0), 2), -_STRONGEST_DETAIL, _STRONGEST_DETAIL)
    return detail
