"""Iterating over a clip's frames with their neighbours, and processing several frames at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from caffe_compat.backends.devices import thread_count
from caffe_compat.errors import CaffeCompatError
from caffe_compat.inference.clips import Frame, InputClip
from caffe_compat.media import Picture
from caffe_compat.threads import in_threads, keeps_to_one_core

# Frames in flight hold at most this many pixels between them, or are one frame. A GPU waits unless many are decoded.
PIXELS_IN_FLIGHT, PIXELS_IN_FLIGHT_ON_GPU = 16_000_000, 80_000_000
_MOST_WORKERS = 8


class Shot(NamedTuple):
    """A frame in its place in a clip."""

    frame: Frame
    # The frames before and after it, the nearest first.
    earlier: tuple[Frame, ...] = ()
    later: tuple[Frame, ...] = ()
    clip: InputClip | None = None
    # A data set's truth holds for the neighbours that it names, whatever they show.
    keeps_neighbours: bool = False

    @property
    def previous(self) -> Frame | None:
        return self.earlier[0] if self.earlier else None

    @property
    def next(self) -> Frame | None:
        return self.later[0] if self.later else None

    def at(self, step: int) -> Frame:
        """The previous frame for -1 and the next for 1, where there is one; else the shot's own."""
        return (self.frame, self.next, self.previous)[step] or self.frame


def shots(frames: Iterable[Frame], clip: InputClip | None = None, reach: int = 0) -> Iterator[Shot]:
    """Each frame with up to `reach` others on either side. A damaged video gives its frames before its error."""
    earlier, waiting = deque[Frame](maxlen=reach), deque[Frame]()

    def all_but(kept: int) -> Iterator[Shot]:
        while len(waiting) > kept:
            frame = waiting.popleft()
            yield Shot(frame, tuple(earlier), tuple(waiting), clip)
            earlier.appendleft(frame)

    try:
        for frame in frames:
            waiting.append(frame)
            yield from all_but(reach)
    except CaffeCompatError:
        yield from all_but(1)
        raise
    yield from all_but(0)


def readable(frame: Frame | None) -> Picture | None:
    """A neighbour's picture. One that cannot be read counts as missing here, and is reported in its own turn."""
    try:
        return None if frame is None else frame.image
    except CaffeCompatError:
        return None


def overlapped[Result](work: Callable[[Shot], Result], run: Iterable[Shot], on_gpu: bool = False) -> Iterator[Result]:
    """Results in order. Once a run proves long, each frame keeps to one core, unless it is live and so should not wait.

    That goes by a frame's number and not by timing, because `fast` rounds a little differently on one core.
    """
    cores = thread_count()
    workers = 32 if on_gpu else min(cores + 1, _MOST_WORKERS)  # on a GPU, waiting threads make up the batches
    budget = PIXELS_IN_FLIGHT_ON_GPU if on_gpu else PIXELS_IN_FLIGHT

    def numbered_work(numbered: tuple[int, Shot]) -> Result:
        number, shot = numbered
        is_live = shot.clip is not None and shot.clip.is_live
        with keeps_to_one_core.set(1 < cores <= workers <= number and not is_live):
            return work(shot)

    return in_threads(numbered_work, enumerate(run), workers, share=lambda each: each[1].frame.pixels / budget)
