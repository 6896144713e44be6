"""The progress bar of a job."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from caffe_compat.inference.clips import InputClip
from caffe_compat.media.video import WHOLE


class FrameProgress:
    """Counts frames. It shows only on a terminal, and otherwise does not even import Rich, which is slow to start."""

    def __init__(self, clips: Sequence[InputClip], wanted: bool) -> None:
        self._bar: Any = None
        if wanted and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

            columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
            counts = [clip.count() if clip.span == WHOLE else None for clip in clips]
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True)
            self._task = self._bar.add_task("", total=None if None in counts else sum(filter(None, counts)))

    def __enter__(self) -> None:
        if self._bar is not None:
            self._bar.start()

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def advance(self, frames: int = 1) -> None:
        if self._bar is not None:
            self._bar.advance(self._task, frames)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """So that a message gets a line to itself."""
        self.__exit__()
        yield
        self.__enter__()
