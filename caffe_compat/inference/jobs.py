"""Working through clips and writing a result for each frame, to files or to video."""

import logging
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from pathlib import Path

from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import PathLike, refuse_overwriting
from caffe_compat.inference.clips import VIDEO_FRAME_NUMBER, Clip, find_clips
from caffe_compat.inference.network import UnsuitableModel
from caffe_compat.inference.shots import Shot, overlapped, shots
from caffe_compat.media import Array
from caffe_compat.media.images import IMAGE_SUFFIXES, write_image
from caffe_compat.media.video import DEFAULT_RATE, ENCODERS, VIDEO_SUFFIXES, Timing, Video, write_video

logger = logging.getLogger(__name__)

_FILE_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".npy", ".flo", ".pfm"}
_SYNONYMS = {".jpeg": ".jpg", ".tiff": ".tif"}


@dataclass(frozen=True)
class Task:
    """What to do with each frame."""

    compute: Callable[[Shot], Array]
    write: Callable[[Path, Array], None] = write_image
    neighbours: bool = False  # whether shots need them
    pairs: bool = False  # whether the last frame of a clip has no result
    on_gpu: bool = False
    also_reads: Sequence[Path] = ()


class Job:
    """Inputs and the place for their results, checked before any model is loaded.

    `output` is one file if its suffix names a format, and a folder otherwise. `suffixes` are those on offer, the
    default first. Under torchrun, each process takes its share of the outputs.
    """

    def __init__(
        self,
        inputs: Sequence[PathLike],
        output: PathLike,
        suffixes: Sequence[str],
        format: str | None = None,
        fps: float | None = None,
        resume: bool = False,
    ) -> None:
        self.output, self.resume = Path(output), resume
        self.is_one_file = self.output.suffix.lower() in _FILE_SUFFIXES and not self.output.is_dir()
        self.suffix = self._suffix([*suffixes, *ENCODERS], format)
        self.is_video = self.suffix in ENCODERS
        self.clips = find_clips(inputs, self.output)
        self.inputs = [path for clip in self.clips for path in clip.files]
        if fps is not None and not (self.is_video and 0.01 <= fps <= 1000 and not all(c.is_video for c in self.clips)):
            raise CaffeCompatError("--fps sets the rate, up to 1000, of a video that is written from pictures")
        self.rate = DEFAULT_RATE if fps is None else Fraction(fps).limit_denominator(1001)
        if not self.is_one_file and self.output.exists() and not self.output.is_dir():
            raise CaffeCompatError(f"{self.output}: this is a file, but the output must be a folder")
        self._written = self._skipped = 0
        self._failures: list[CaffeCompatError] = []
        self._advance: Callable[[], None] = lambda: None

    def run(self, task: Task) -> None:
        """A picture or video that cannot be done is reported and the rest go on; then this raises."""
        self._check(task)
        rank, processes = _place_among_processes()
        turns = count()

        def due(target: Path) -> bool:
            if next(turns) % processes != rank:
                return False
            self._skipped += (done := self.resume and target.exists())
            return not done

        with self._progress(processes) as self._advance:
            if self.is_video:
                for clip, target in zip(self.clips, self._video_targets(), strict=True):
                    if due(target):
                        self._write_video(task, clip, target)
            else:
                self._write_files(task, due)
        self._report()

    def protect(self, target: Path) -> None:
        """Refuse a further output that is an input or one of the results."""
        refuse_overwriting([target], self.inputs)
        if any(str(each.resolve()).casefold() == str(target.resolve()).casefold() for each in self._targets([])):
            raise CaffeCompatError(f"{target}: one of the results goes there; choose another name")

    def _suffix(self, known: Collection[str], format: str | None) -> str:
        asked = [f".{format.lower().lstrip('.')}"] if format else []
        asked += [self.output.suffix.lower()] if self.is_one_file else []
        chosen = {_SYNONYMS.get(suffix, suffix) for suffix in asked} or {next(iter(known))}
        if len(chosen) > 1:
            raise CaffeCompatError(f"{self.output}: its suffix disagrees with --format {format}")
        if not chosen <= set(known):
            raise CaffeCompatError(
                f"cannot write {asked[0][1:]}; the formats are {listing((s[1:] for s in known), 20)}"
            )
        return chosen.pop()

    def _check(self, task: Task) -> None:
        first = self.clips[0]
        if self.is_one_file:
            # A pair of frames for one file is a request for the first one's result.
            several = not self.is_video and (first.is_video or len(first.files) > 1 + task.neighbours)
            if several or len(self.clips) > 1:
                raise CaffeCompatError(f"{self.output}: there are several results, so the output must be a folder")
        inputs = [*self.inputs, *task.also_reads]
        refuse_overwriting(self._targets(inputs), inputs)

    def _targets(self, inputs: Iterable[Path]) -> list[Path]:
        """Every output. A video's frames are not counted yet, so of those only any that could be one of `inputs`."""
        if self.is_video:
            return self._video_targets()
        numbers = {match[0] for path in inputs if (match := VIDEO_FRAME_NUMBER.search(path.stem))}
        ends = [numbers if clip.is_video else {""} for clip in self.clips]
        return [
            self._target(name + end)
            for clip, each in zip(self.clips, ends, strict=True)
            for name in clip.names
            for end in each
        ]

    def _target(self, name: str) -> Path:
        return self.output if self.is_one_file else self.output / f"{name}{self.suffix}"

    def _video_targets(self) -> list[Path]:
        """Pictures give a video that is named after their folder, unless that would not tell it from another."""
        folders = [
            Path(clip.names[0]).parent.as_posix().strip(".") or clip.files[0].resolve().parent.name
            for clip in self.clips
        ]
        names = [clip.names[0] if clip.is_video else folder for clip, folder in zip(self.clips, folders, strict=True)]
        if len({name.casefold() for name in names}) < len(names) or not all(names):
            names = [clip.names[0] for clip in self.clips]
        return [self._target(name) for name in names]

    def _shots(self, task: Task, clip: Clip) -> Iterator[Shot]:
        for shot in shots(clip.frames(), clip, task.neighbours):
            is_extra = task.pairs or (self.is_one_file and not self.is_video)
            if shot.next is not None or shot.previous is None or not is_extra:
                yield shot

    def _write_files(self, task: Task, due: Callable[[Path], bool]) -> None:
        def pending() -> Iterator[Shot]:
            for clip in self.clips:
                try:
                    yield from (shot for shot in self._shots(task, clip) if due(self._target(shot.frame.name)))
                except CaffeCompatError as error:
                    self._fail(error)

        def work(shot: Shot) -> CaffeCompatError | None:
            result = _attempt(task, shot)
            if isinstance(result, CaffeCompatError):
                return result
            task.write(self._target(shot.frame.name), result)  # a failure here, such as a full disk, ends the job
            return None

        for error in map(work, pending()) if self._is_single else overlapped(work, pending(), task.on_gpu):
            self._advance()
            if error is None:
                self._written += 1
            elif len(self.inputs) == 1:  # a video's other frames would fail alike
                raise error
            else:
                self._fail(error)

    def _write_video(self, task: Task, clip: Clip, target: Path) -> None:
        def work(shot: Shot) -> tuple[Array | CaffeCompatError, Fraction | None, Fraction | None]:
            return _attempt(task, shot), shot.frame.time, shot.frame.duration

        try:
            with write_video(target, Video(clip.files[0]).timing if clip.is_video else Timing(self.rate)) as add:
                for result, time, duration in overlapped(work, self._shots(task, clip), task.on_gpu):
                    self._advance()
                    if not isinstance(result, CaffeCompatError):
                        add(result, time, duration)
                    elif clip.is_video or self._is_single:
                        raise result
                    else:
                        self._fail(result)
            self._written += 1
        except UnsuitableModel:
            raise
        except CaffeCompatError as error:
            self._fail(error)

    @property
    def _is_single(self) -> bool:
        return len(self.inputs) == 1 and not self.clips[0].is_video

    def _fail(self, error: CaffeCompatError) -> None:
        if len(self.inputs) > 1:
            logger.warning("skipped %s", error)
        self._failures.append(CaffeCompatError(str(error)))  # without the traceback, which holds the frames

    def _report(self) -> None:
        done = f"{self._written} file{'s' * (self._written != 1)} to {self.output}"
        done += f" ({self._skipped} already there)" if self._skipped else ""
        if self._failures and len(self.inputs) == 1:
            raise self._failures[0]
        if self._failures:
            raise CaffeCompatError(f"{len(self._failures)} of the inputs could not be done; wrote {done}")
        logger.info("Wrote %s", self.output if self.is_one_file and self._written else done)

    @contextmanager
    def _progress(self, processes: int) -> Iterator[Callable[[], None]]:
        if self._is_single or processes > 1 or not sys.stderr.isatty():
            yield lambda: None
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        counts = [clip.count() for clip in self.clips]
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            frames = bar.add_task("", total=None if None in counts else sum(filter(None, counts)))
            steps = count(1)
            yield lambda: bar.update(frames, completed=next(steps) + self._skipped * (not self.is_video))


def _attempt(task: Task, shot: Shot) -> Array | CaffeCompatError:
    try:
        return task.compute(shot)
    except UnsuitableModel:
        raise
    except CaffeCompatError as error:
        return error


def _place_among_processes() -> tuple[int, int]:
    """This process's rank, and how many there are. LOCAL_RANK tells torchrun from a cluster's own variables."""
    if not {"LOCAL_RANK", "RANK", "WORLD_SIZE"} <= os.environ.keys():
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
