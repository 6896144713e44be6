"""The progress bar of `train`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from caffe_compat.training.journal import Record
from caffe_compat.training.solver import Solver


@contextmanager
def progress_bar(solver: Solver) -> Iterator[None]:
    """On a terminal, the loss and the time left, below the log's lines."""
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    console = Console(stderr=True)
    bar = Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=600
    )
    task = bar.add_task("starting", total=1, completed=0)

    def show(record: Record, loss: float) -> None:
        bar.update(task, completed=record.progress, description=f"iteration {record.iteration}, loss {loss:.5g}")

    if bar.disable:
        yield
        return
    solver.journal.watcher = show
    bar.reset(task, completed=solver.progress)  # type: ignore[arg-type]
    handlers = logging.getLogger("caffe_compat").handlers
    terminal = sys.stderr
    printing = [each for each in handlers if isinstance(each, logging.StreamHandler) and each.stream is terminal]
    with bar:
        for handler in printing:
            handler.setStream(sys.stderr)  # now Rich's, which prints above the bar
        try:
            yield
        finally:
            for handler in printing:
                handler.setStream(terminal)
