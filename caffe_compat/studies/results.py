"""What a study keeps in its folder: its settings, its scores and its tables."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import read_text, write_text

Scores = Mapping[str, Any]


def record_settings(folder: Path, settings: Mapping[str, object]) -> None:
    """Write each setting to NAME.txt. Refuse a folder that records another value, since results would be mixed."""
    records = {folder / f"{name}.txt": f"{value}\n" for name, value in settings.items()}
    if any(path.exists() and read_text(path) != text for path, text in records.items()):
        raise CaffeCompatError(f"{folder}: holds a study with other settings; choose a new folder")
    for path, text in records.items():
        write_text(path, text)


def write_scores(path: Path, scores: Scores) -> None:
    write_text(path, json.dumps(scores, indent=1))


def read_scores(path: Path) -> Scores:
    return dict(json.loads(read_text(path)))


def mean_and_spread(values: Sequence[float], digits: int) -> str:
    """The mean, with the standard deviation if there are several values."""
    figures = [fmean(values), stdev(values)] if len(values) > 1 else values
    return " ± ".join(f"{figure:.{digits}f}" for figure in figures)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def write_tables(folder: Path, markdown: str) -> None:
    """Write tables.md, and print it."""
    write_text(folder / "tables.md", markdown)
    print(markdown)
