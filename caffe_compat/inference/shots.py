"""Walking along a clip with each frame's neighbours at hand, and working on several frames at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, visible_files
from caffe_compat.inference.clips import Clip, Frame
from caffe_compat.media import Picture
from caffe_compat.threads import core_count, in_threads

Result = TypeVar("Result")

# Frames in flight hold at most this many pixels between them, or are one frame.
PIXELS_IN_FLIGHT = 16_000_000


class Shot(NamedTuple):
    """A frame in its place in a clip."""

    frame: Frame
    previous: Frame | None = None
    next: Frame | None = None
    index_in_clip: int = 0
    clip: Clip | None = None


def shots(frames: Iterable[Frame], clip: Clip | None = None, neighbours: bool = True) -> Iterator[Shot]:
    if not neighbours:
        yield from (Shot(frame, None, None, index, clip) for index, frame in enumerate(frames))
        return
    frames = iter(frames)
    previous, frame, index = None, next(frames, None), 0
    while frame is not None:
        following = next(frames, None)
        yield Shot(frame, previous, following, index, clip)
        previous, frame, index = frame, following, index + 1


def readable(frame: Frame | None) -> Picture | None:
    """A neighbour's picture. One that cannot be read counts as missing here, and is reported in its own turn."""
    try:
        return None if frame is None else frame.image
    except CaffeCompatError:
        return None


def overlapped(work: Callable[[Shot], Result], run: Iterable[Shot], on_gpu: bool = False) -> Iterator[Result]:
    """Results in order. While one thread has the network, the others decode, estimate flow and write."""
    workers = 32 if on_gpu else min(core_count() + 1, 8)  # on a GPU, waiting threads make up the batches
    return in_threads(work, run, workers, share=lambda shot: shot.frame.pixels / PIXELS_IN_FLIGHT)


class FrameFiles:
    """A folder with a file for each frame, such as flow or boundary maps from another program."""

    def __init__(self, folder: PathLike, suffixes: Sequence[str]) -> None:
        self.folder, self.suffixes = Path(folder), suffixes
        found = visible_files(folder, suffixes, recursive=True)
        if not found:
            raise CaffeCompatError(f"{folder}: found no {' or '.join(suffixes)} files")
        # One kind only: programs often put a coloured .png beside each .flo file.
        kind = min((path.suffix.lower() for path in found), key=suffixes.index)
        self.files = [path for path in found if path.suffix.lower() == kind]
        self._by_name = {path.relative_to(folder).with_suffix("").as_posix().casefold(): path for path in self.files}
        self._named_clips: dict[Path, bool] = {}

    def find(self, shot: Shot, step: int = 0) -> Path | None:
        """The file of a shot's frame, or with a `step` of -1 or 1 of its neighbour.

        Files are named as our commands name their outputs. If none is, and they number as many as the frames or one
        fewer, they are taken in order.
        """
        frame = (shot.frame, shot.next, shot.previous)[step]
        if frame is None:
            return None
        if shot.clip is None or self._go_by_name(shot.clip):
            return self._by_name.get(frame.name.casefold())
        index = shot.index_in_clip + step
        return self.files[index] if index < len(self.files) else None

    def require(self, shot: Shot, step: int = 0) -> Path:
        if path := self.find(shot, step):
            return path
        frame = (shot.frame, shot.next, shot.previous)[step] or shot.frame
        raise CaffeCompatError(f"{self.folder} has no {frame.name}{self.files[0].suffix}")

    def _go_by_name(self, clip: Clip) -> bool:
        if clip.files[0] not in self._named_clips:
            names = [f"{clip.names[0]}_000000"] if clip.is_video else clip.names
            named = any(name.casefold() in self._by_name for name in names)
            self._named_clips[clip.files[0]] = (
                named or not clip.alone or (clip.count() or 0) - len(self.files) not in (0, 1)
            )
        return self._named_clips[clip.files[0]]
