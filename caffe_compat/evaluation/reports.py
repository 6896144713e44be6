"""Scores as tables, as JSON, and as the text files of the BSDS benchmark."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.folders import Scores
from caffe_compat.evaluation.labels import LabelScores
from caffe_compat.evaluation.scores import BoundaryScores, Curve, f_measure
from caffe_compat.files import read_text, write_text

CURVE_FILE = "eval_bdry_thr.txt"
_BENCHMARK_FILES = ("eval_bdry.txt", CURVE_FILE, "eval_bdry_img.txt", "eval_bdry_names.txt")
_SCORES_FILE, _CONFUSION_FILE = "scores.json", "confusion.txt"

Table = tuple[list[str], list[list[str]]]

_HEADINGS = {
    **{name: name for name in ("ODS", "OIS", "AP", "R50")},
    "annotator_mAP": "Annotator mAP",
    "threshold": "ODS threshold",
    "global_average": "Global avg.",
    "class_average": "Class avg.",
    "J": "J",
    "mean_IoU": "Mean IoU",
    "band_accuracy": "Band accuracy",
    "band_mean_IoU": "Band mean IoU",
    "images": "Images",
}


def tables(results: Mapping[str, Scores]) -> list[Table]:
    """A row for each method and, for label maps, a second table with a row for each class."""
    summaries = {name: scores.summary() for name, scores in results.items()}
    keys = [key for key in _HEADINGS if key in next(iter(summaries.values()))]
    rows = [[name, *(_cell(summary[key]) for key in keys)] for name, summary in summaries.items()]
    found = [(["Method", *(_HEADINGS[key] for key in keys)], rows)]
    by_class = {name: summary["class_IoU"] for name, summary in summaries.items() if "class_IoU" in summary}
    if by_class:
        classes = dict.fromkeys(label for ious in by_class.values() for label in ious)
        rows = [[label, *(_cell(ious.get(label)) for ious in by_class.values())] for label in classes]
        found.append((["Class", *(f"IoU of {name}" for name in by_class)], rows))
    return found


def as_json(results: Mapping[str, Scores]) -> str:
    """One method's scores, or those of several by name."""
    summaries = {name: scores.summary() for name, scores in results.items()}
    return json.dumps(summaries if len(summaries) > 1 else next(iter(summaries.values())), indent=2)


def report_files(folder: Path, methods: Sequence[str]) -> list[Path]:
    """The files that `write_reports` may write."""
    places = _method_folders(folder, methods)
    return [folder / _SCORES_FILE, *(place / name for place in places for name in (*_BENCHMARK_FILES, _CONFUSION_FILE))]


def write_reports(folder: Path, results: Mapping[str, Scores]) -> None:
    """scores.json and each method's text files."""
    write_text(folder / _SCORES_FILE, as_json(results) + "\n")
    for place, scores in zip(_method_folders(folder, list(results)), results.values(), strict=True):
        if isinstance(scores, LabelScores):
            write_text(place / _CONFUSION_FILE, _lines(scores.whole.matrix))
        else:
            for name, text in zip(_BENCHMARK_FILES, _benchmark_texts(scores), strict=True):
                write_text(place / name, text)


def read_curve(path: Path) -> Curve:
    """The curve of an earlier or published run, from its eval_bdry_thr.txt."""
    try:
        rows = np.array([line.split()[:3] for line in read_text(path, 2**20).splitlines() if line.strip()], float)
    except ValueError:
        rows = np.empty(0)
    if rows.shape[1:] != (3,) or not np.isfinite(rows).all():
        raise CaffeCompatError(f"{path}: expected lines of threshold, recall and precision, as in {CURVE_FILE}")
    return Curve(*rows[rows[:, 0].argsort(kind="stable")].T)


def _method_folders(folder: Path, methods: Sequence[str]) -> list[Path]:
    return [folder / name for name in methods] if len(methods) > 1 else [folder]


def _benchmark_texts(scores: BoundaryScores) -> list[str]:
    """In the order of `_BENCHMARK_FILES`."""
    curve = scores.curve
    best = (Curve.from_table(curve.thresholds, counts.table).best() for counts in scores.counts)
    return [
        _lines([(*curve.best(), *scores.ois_rates, scores.ois, scores.ap)], "10g"),
        _lines(zip(*curve, f_measure(curve.recall, curve.precision), strict=True), "10g"),
        _lines(((number, *point) for number, point in enumerate(best, 1)), "10g"),
        _lines([name] for name in scores.names),
    ]


def _lines(rows: Iterable[Iterable[object]], spec: str = "") -> str:
    return "".join(" ".join(format(value, spec) for value in row) + "\n" for row in rows)


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
