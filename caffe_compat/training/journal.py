"""What a run reports: log lines, a CSV file, a plot and TensorBoard."""

import csv
import io
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from caffe_compat.errors import import_extra
from caffe_compat.files import atomic_path, read_text, write_text
from caffe_compat.schema.messages import Message
from caffe_compat.training.testing import Scores

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 30
# Without `display`, the CSV file gets about this many rows.
_ROWS = 1000


@dataclass(frozen=True, slots=True)
class Record:
    """Where the run stood when an iteration began."""

    iteration: int
    seconds: float
    rate: float
    progress: float


class Journal:
    """Logs as the solver's `display` says. It writes files only after `open`."""

    def __init__(self, solver: Message, outputs: Sequence[str]) -> None:
        self.solver, self.outputs = solver, outputs
        self.recent: deque[float] = deque(maxlen=solver.average_loss)
        self.rows: dict[int, dict[str, float]] = {}
        # Called with each iteration's record and smoothed loss.
        self.watcher: Callable[[Record, float], None] | None = None
        self._prefix: str | None = None
        self._board: Any = None
        self._saved = time.monotonic()
        self._noted_progress = 0.0

    @property
    def loss(self) -> float:
        """The mean of the last `average_loss` iterations."""
        return fmean(self.recent) if self.recent else 0.0

    def open(self, prefix: str, iteration: int) -> None:
        """Keep PREFIX.csv from now on, with the rows that it has from before `iteration`."""
        self._prefix = prefix
        if iteration and (path := Path(f"{prefix}.csv")).is_file():
            try:
                rows = ({name: float(cell) for name, cell in row.items() if cell} for row in _read_rows(path))
                self.rows = {int(row.pop("iteration")): row for row in rows if row["iteration"] < iteration}
            except ValueError, KeyError, TypeError, csv.Error:
                logger.warning("%s is not a training log; starting a new one", path)
        self.save()  # a folder that cannot be written is better found now than at the first snapshot
        if self.solver.tensorboard:
            import_extra("tensorboard", "tensorboard", "TensorBoard logging")
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(f"{prefix}_tensorboard", purge_step=iteration)

    def trained(self, record: Record, loss: float, outputs: Sequence[float]) -> None:
        self.recent.append(loss)
        if self.watcher:
            self.watcher(record, self.loss)
        display = self.solver.display
        if record.iteration % display if display else 0 < record.progress < self._noted_progress + 1 / _ROWS:
            return
        self._noted_progress = record.progress
        named = dict(zip(self.outputs, outputs, strict=True))
        if display:
            parts = f" ({_listed(named)})" if len(named) > 1 else ""
            when = f"Iteration {record.iteration} ({record.seconds:.1f} s)"
            logger.info("%s, loss = %.6g, lr = %.4g%s", when, self.loss, record.rate, parts)
        own = {"seconds": record.seconds, "rate": record.rate, "loss": self.loss}
        self._note(record.iteration, own | {f"train/{name}": value for name, value in named.items()})

    def tested(self, iteration: int, index: int, scores: Scores) -> None:
        logger.info(
            "Iteration %d, test net #%d: loss = %.6g (%s)", iteration, index, scores.loss, _listed(scores.outputs)
        )
        name = f"test{index or ''}"
        self._note(iteration, {f"{name}_loss": scores.loss} | {f"{name}/{top}": v for top, v in scores.outputs.items()})

    def _note(self, iteration: int, values: dict[str, float]) -> None:
        if self._prefix is None:
            return
        self.rows.setdefault(iteration, {}).update(values)
        for name, value in values.items() if self._board else ():
            self._board.add_scalar(name, value, iteration)
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        """Every column that a layer names starts with our own word, so a spreadsheet never takes it for a formula."""
        if self._prefix is None:
            return
        names = dict.fromkeys(
            ("iteration", "seconds", "rate", "loss", *(name for row in self.rows.values() for name in row))
        )
        writer = csv.DictWriter(text := io.StringIO(), list(names), lineterminator="\n")
        writer.writeheader()
        for iteration, row in self.rows.items():
            writer.writerow({"iteration": iteration} | {name: f"{value:.7g}" for name, value in row.items()})
        write_text(f"{self._prefix}.csv", text.getvalue())
        self._saved = time.monotonic()

    def close(self) -> None:
        self.save()
        if self._board:
            self._board.close()
        if self._prefix is not None and self.rows:
            _plot(self.rows, f"{self._prefix}_loss.png")


def _listed(values: dict[str, float]) -> str:
    return ", ".join(f"{name} = {value:.6g}" for name, value in values.items())


def _read_rows(path: Path) -> csv.DictReader[str]:
    return csv.DictReader(io.StringIO(read_text(path)))


def _plot(rows: dict[int, dict[str, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5))
    axes = figure.subplots()
    columns = dict.fromkeys(name for row in rows.values() for name in row if name.endswith("loss") and "/" not in name)
    losses: list[float] = []
    for name in columns:
        points = {iteration: row[name] for iteration, row in rows.items() if name in row}
        marker = "" if name == "loss" and len(points) > 1 else "o"
        axes.plot(
            list(points), list(points.values()), marker=marker, label=name.removesuffix("loss").strip("_") or "train"
        )
        losses += points.values()
    axes.set(xlabel="iteration", ylabel="loss", yscale="log" if 0 < 30 * min(losses) < max(losses) else "linear")
    axes.grid(alpha=0.3)
    axes.legend()
    with atomic_path(path) as draft:
        figure.savefig(draft, dpi=100)
