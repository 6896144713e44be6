"""Working through a job's clips and writing a result for each frame, to files or to video."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

from caffe_compat.errors import CaffeCompatError
from caffe_compat.inference.clips import InputClip
from caffe_compat.inference.jobs import Job
from caffe_compat.inference.network import UnsuitableModel
from caffe_compat.inference.progress import FrameProgress
from caffe_compat.inference.shots import Shot, overlapped, shots
from caffe_compat.media import Array
from caffe_compat.media.pictures import beside
from caffe_compat.media.video import Timing, write_video

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FrameTask:
    """What to do with each frame."""

    compute: Callable[[Shot], Any]  # whatever `write` takes; for a video, a picture
    write: Callable[[Path, Any], None]
    reach: int = 0  # how many frames a shot needs on either side
    skips_last: bool = False  # whether the last frame of a clip has no result
    on_gpu: bool = False
    also_reads: Sequence[Path] = ()


def run(job: Job, task: FrameTask) -> None:
    """A picture or video that cannot be done is reported and the rest go on; then this raises.

    Under torchrun, each process takes its share of the outputs.
    """
    job.check(task.reach > 0, task.also_reads)
    runner = _JobRunner(job, task)
    runner.work()
    runner.report()


class _JobRunner:
    def __init__(self, job: Job, task: FrameTask) -> None:
        self.job, self.task = job, task
        self.rank, self.processes = _place_among_processes()
        self.is_one_picture = len(job.inputs) == 1 and not job.clips[0].is_video
        self.bar = FrameProgress(job.clips, wanted=self.processes == 1 and not self.is_one_picture)
        self.turns = count()
        self.written = self.skipped = 0
        self.failures: list[str] = []  # not the errors, whose tracebacks hold frames

    def work(self) -> None:
        with self.bar:
            if not self.job.is_video:
                return self._write_files()
            for clip, target in zip(self.job.clips, self.job.video_targets(), strict=True):
                if self._is_due(target):
                    self._write_video(clip, target)
                else:
                    self.bar.advance(clip.count() or 0)

    def report(self) -> None:
        done = f"{self.written} file{'s' * (self.written != 1)} to {self.job.output}"
        done += f" ({self.skipped} already there)" if self.skipped else ""
        if self.failures and len(self.job.inputs) == 1:
            raise CaffeCompatError(self.failures[0])
        if self.failures:
            raise CaffeCompatError(f"{len(self.failures)} of the inputs could not be done; wrote {done}")
        logger.info("Wrote %s", self.job.output if self.job.is_one_file and self.written else done)

    def _is_due(self, target: Path) -> bool:
        if next(self.turns) % self.processes != self.rank:
            return False
        is_there = self.job.resume and target.exists()
        self.skipped += is_there
        return not is_there

    def _shots(self, clip: InputClip) -> Iterator[Shot]:
        skips_last = self.task.skips_last or (self.job.is_one_file and not self.job.is_video)
        for shot in shots(clip.frames(), clip, self.task.reach):
            if not (skips_last and shot.previous and not shot.next):
                yield shot

    def _due_shots(self) -> Iterator[Shot]:
        for clip in self.job.clips:
            try:
                for shot in self._shots(clip):
                    if self._is_due(self.job.target(shot.frame.name)):
                        yield shot
                    else:
                        self.bar.advance()
            except CaffeCompatError as error:
                self._fail(error)

    def _attempt(self, shot: Shot) -> Any:
        """The result, or the error that concerns this frame alone."""
        try:
            result = self.task.compute(shot)
            return beside(shot.frame.image, result) if self.job.side_by_side else result
        except UnsuitableModel:
            raise
        except CaffeCompatError as error:
            return error

    def _write_files(self) -> None:
        def work(shot: Shot) -> CaffeCompatError | None:
            result = self._attempt(shot)
            if isinstance(result, CaffeCompatError):
                return result
            self.task.write(self.job.target(shot.frame.name), result)  # a failure, such as a full disk, ends the job
            return None

        due = self._due_shots()
        # One picture stays in this thread, where Ctrl-C can stop it between tiles.
        for error in map(work, due) if self.is_one_picture else overlapped(work, due, self.task.on_gpu):
            self.bar.advance()
            if error is None:
                self.written += 1
            elif len(self.job.inputs) == 1:  # a video's other frames would fail alike
                raise error
            else:
                self._fail(error)

    def _write_video(self, clip: InputClip, target: Path) -> None:
        def work(shot: Shot) -> tuple[Array | CaffeCompatError, Fraction | None, Fraction | None]:
            return self._attempt(shot), shot.frame.time, shot.frame.duration

        try:
            timing = clip.video.timing if clip.is_video else Timing(self.job.rate)
            sound = clip.video if clip.is_video and not self.job.mute else None
            # Ctrl-C is how a recording ends, so it keeps the file.
            with write_video(target, timing, sound) as add, suppress(*[KeyboardInterrupt] * clip.is_live):
                for result, time, duration in overlapped(work, self._shots(clip), self.task.on_gpu):
                    self.bar.advance()
                    if not isinstance(result, CaffeCompatError):
                        add(result, time, duration)
                    elif len(clip.files) == 1:
                        raise result
                    else:
                        self._fail(result)
            self.written += 1
        except UnsuitableModel:
            raise
        except CaffeCompatError as error:
            self._fail(error)

    def _fail(self, error: CaffeCompatError) -> None:
        self.failures.append(str(error))
        if len(self.job.inputs) > 1:
            with self.bar.hidden():
                logger.warning("skipped %s", error)


def _place_among_processes() -> tuple[int, int]:
    """This process's rank, and how many there are. LOCAL_RANK tells torchrun from a cluster's own variables."""
    if not {"LOCAL_RANK", "RANK", "WORLD_SIZE"} <= os.environ.keys():
        return 0, 1
    rank, processes = os.environ["RANK"], os.environ["WORLD_SIZE"]
    if not (rank.isdecimal() and processes.isdecimal() and int(rank) < int(processes)):
        raise CaffeCompatError(f"$RANK must be a number below $WORLD_SIZE, but they are {rank!r} and {processes!r}")
    return int(rank), int(processes)
