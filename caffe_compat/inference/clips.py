"""What the inputs of a command stand for: runs of frames, each frame with a name of its own for its output."""

import glob
import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, partial
from itertools import groupby, takewhile
from pathlib import Path

from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import PathLike, natural_key, visible_files
from caffe_compat.media import Picture
from caffe_compat.media.image_files import UNREADABLE_SUFFIXES
from caffe_compat.media.images import IMAGE_SUFFIXES, image_size, is_animated_gif, read_image, resize
from caffe_compat.media.live import is_live, live_name
from caffe_compat.media.video import VIDEO_SUFFIXES, WHOLE, Span, Video

logger = logging.getLogger(__name__)

VIDEO_FRAME_NUMBER = re.compile(r"_\d{6,}$")
_THUMBNAIL_SIZE = (64, 112)
_READABLE = IMAGE_SUFFIXES | VIDEO_SUFFIXES
# Drawings, icons, depth maps and bare video streams are seldom meant as inputs, so they only get a warning.
_PASSED_OVER = {
    ".svg",
    ".eps",
    ".ico",
    ".pfm",
    ".raw",
    ".mxf",
    ".dv",
    ".m2v",
    ".h264",
    ".h265",
    ".hevc",
    ".mjpeg",
    ".rm",
}


@dataclass
class Frame:
    """A picture that is read on first use and once, by whichever thread comes first."""

    name: str  # its output's path without the suffix; empty for an array
    origin: str  # for messages
    source: Path | Picture
    time: Fraction | None = None
    duration: Fraction | None = None
    number: int = 0  # in its clip
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _thumbnail: Picture | None = None

    @property
    def image(self) -> Picture:
        with self._lock:
            if isinstance(self.source, Path):
                self.source = read_image(self.source)
            return self.source

    @property
    def thumbnail(self) -> Picture:
        if self._thumbnail is None:
            self._thumbnail = resize(self.image, *_THUMBNAIL_SIZE)
        return self._thumbnail

    @property
    def pixels(self) -> int:
        """Without decoding; 0 if the file is unreadable."""
        source = self.source
        try:
            height, width = image_size(source) if isinstance(source, Path) else source.shape[:2]
        except CaffeCompatError:
            return 0
        return int(height * width)


@dataclass
class InputClip:
    """One video, or pictures that follow each other. `names` has one entry for each of `files`."""

    files: list[Path]
    names: list[str]
    alone: bool = True  # the command's only clip
    is_video: bool = False
    span: Span = WHOLE

    @property
    def is_live(self) -> bool:
        return self.is_video and is_live(self.files[0])

    @cached_property
    def video(self) -> Video:
        return Video(self.files[0], self.span)

    def frames(self) -> Iterator[Frame]:
        if not self.is_video:
            yield from (
                Frame(self.names[index], str(path), path, number=index) for index, path in enumerate(self.files)
            )
            return
        for index, frame in enumerate(self.video):
            number = self.video.skipped + index
            yield Frame(self.frame_name(number), f"{self.files[0]}, frame {number}", *frame, number)

    def frame_name(self, index: int) -> str:
        return f"{self.names[0]}_{index:06d}" if self.is_video else self.names[index]

    def count(self) -> int | None:
        """The number of frames, if the header of a video tells."""
        if self.is_live:
            return None
        try:
            return self.video.length if self.is_video else len(self.files)
        except CaffeCompatError:
            return None


def find_clips(
    inputs: Sequence[PathLike], output: Path | None = None, span: Span = WHOLE, animations: bool = True
) -> list[InputClip]:
    """Files, folders (with their subfolders), glob patterns, pipes and cameras as clips.

    Nothing found under `output` is an input. With `animations`, an animated GIF that is named is a video.
    """
    if "" in inputs:  # as from an unset variable; Path would take it for the working folder
        raise CaffeCompatError("an input's name is empty")
    paths = list(map(Path, inputs))
    moving = {path for path in paths if is_live(path) or (animations and _is_animation(path))}

    def is_video(path: Path) -> bool:
        return path in moving or _is_video(path)

    runs: list[list[tuple[Path, Path]]] = []  # each file, with the folder that its name is relative to
    for is_file, arguments in groupby(paths, key=lambda path: path in moving or (path.exists() and not path.is_dir())):
        if is_file:
            runs += _runs([(path, path.parent) for path in _in_frame_order(list(arguments))], is_video)
        else:
            runs += [run for argument in arguments for run in _runs(_found(argument, output), is_video)]
    if len(runs) > 1:  # a file that two arguments cover is done once, but one picture may be both frames of a pair
        first_run = {_absolute(path): index for index, run in reversed(list(enumerate(runs))) for path, _ in run}
        runs = [[each for each in run if first_run[_absolute(each[0])] == index] for index, run in enumerate(runs)]
    files = [each for run in runs for each in run]
    named = [
        (Path(live_name(path)), Path()) if path in moving and is_live(path) else (path, root) for path, root in files
    ]
    names = iter(_distinct_names(named, [is_video(path) for path, _ in files]))
    runs = [run for run in runs if run]
    return [
        InputClip([path for path, _ in run], [next(names) for _ in run], len(runs) == 1, is_video(run[0][0]), span)
        for run in runs
    ]


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (a link keeps its own name)


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _is_animation(path: Path) -> bool:
    return path.suffix.lower() == ".gif" and path.is_file() and is_animated_gif(path)


def _in_frame_order(files: list[Path]) -> list[Path]:
    """A shell sorts `*.png` by letter, with frame10 before frame2. Any other order is the user's own."""
    keys: list[Callable[[Path], str]] = [str, lambda path: re.sub(r"[\W_]", "", str(path)).casefold()]
    by_letter = len(files) > 2 and any(files == sorted(files, key=key) for key in keys)
    return sorted(files, key=natural_key) if by_letter else files


def _found(argument: Path, output: Path | None) -> list[tuple[Path, Path]]:
    suffixes = _READABLE | _PASSED_OVER | UNREADABLE_SUFFIXES.keys()
    listed = partial(visible_files, suffixes=suffixes, recursive=True)
    if argument.is_dir():
        root, files = argument, listed(argument)
    elif re.search(r"[*?[]", str(argument)):
        root = Path(*takewhile(lambda part: not re.search(r"[*?[]", part), argument.parts))
        matches = map(Path, glob.glob(str(argument), recursive=True))  # noqa: PTH207 (Path.glob takes hidden files)
        inside = (listed(path) if path.is_dir() else [path] for path in matches)
        files = list({path for paths in inside for path in paths if path.suffix.lower() in suffixes})
        files.sort(key=lambda path: (natural_key(path.parent), natural_key(path.name)))
    else:
        raise CaffeCompatError(f"{argument}: no such file or folder")

    if output is not None and not _absolute(root).is_relative_to(_absolute(output)):
        files = [path for path in files if not _absolute(path).is_relative_to(_absolute(output))]
    files = _without_side_files(files)
    pictures = [path for path in files if not _is_video(path)]
    if argument.is_dir() and len(pictures) < len(files) and any(path.suffix.lower() in _READABLE for path in pictures):
        logger.info("%s: taking its pictures only; to do its videos too, name them", argument)
        files = pictures
    if not files:
        raise CaffeCompatError(f"{argument}: found no pictures or videos")
    return [(path, root) for path in files]


def _without_side_files(files: list[Path]) -> list[Path]:
    """An unreadable picture stays, and so fails the job, unless a readable one has its name, as with RAW+JPEG."""
    readable = {path.with_suffix("") for path in files if path.suffix.lower() in _READABLE}
    others = (path for path in files if path.suffix.lower() not in _READABLE)
    left_out = dict.fromkeys(
        path for path in others if path.suffix.lower() in _PASSED_OVER or path.with_suffix("") in readable
    )
    if left_out:
        logger.warning("left out, in a format that is not read: %s", listing(left_out))
    return [path for path in files if path not in left_out]


def _runs(files: list[tuple[Path, Path]], is_video: Callable[[Path], bool]) -> list[list[tuple[Path, Path]]]:
    """A video is a run, and so are the pictures of one folder. Two pictures named on their own are a pair."""
    if len(files) == 2 and all(path.parent == root and not is_video(path) for path, root in files):
        return [files]
    runs = groupby(files, key=lambda each: each[0] if is_video(each[0]) else each[0].parent)
    return [[next(run)] if is_video(key) and not key.is_dir() else list(run) for key, run in runs]


def _distinct_names(files: Sequence[tuple[Path, Path]], are_videos: Sequence[bool]) -> Iterable[str]:
    """Stems where those differ. Where not, folders, then suffixes, then numbers tell files apart, whatever the case."""
    paths = [path.relative_to(root) for path, root in files]
    folders = [_absolute(path).parent for path, _ in files]
    stems = [str(path.with_suffix("")).casefold() for path in paths]
    if len(set(zip(stems, folders, strict=True))) > len(set(stems)):
        common = os.path.commonpath(folders) if len({folder.anchor for folder in folders}) == 1 else None
        paths = [_absolute(path).relative_to(common or _absolute(path).anchor) for path, _ in files]
        stems = [str(path.with_suffix("")).casefold() for path in paths]
    sharing = Counter(stem for stem, _ in set(zip(stems, paths, strict=True)))
    names = [
        (path if sharing[stem] > 1 else path.with_suffix("")).as_posix()
        for stem, path in zip(stems, paths, strict=True)
    ]

    numbered = {VIDEO_FRAME_NUMBER.sub("", stem) for stem in stems if VIDEO_FRAME_NUMBER.search(stem)}
    taken: set[str] = set()
    for name, is_video in zip(names, are_videos, strict=True):
        free, number = name, 1
        while free.casefold() in taken or (is_video and free.casefold() in numbered):
            free = f"{name}-{(number := number + 1)}"
        taken.add(free.casefold())
        yield free
