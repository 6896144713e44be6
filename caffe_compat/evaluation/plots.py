"""Precision-recall curves and confusion matrices."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.folders import Scores
from caffe_compat.evaluation.labels import LabelScores
from caffe_compat.evaluation.scores import BoundaryScores, Curve
from caffe_compat.files import atomic_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Without dates, the same scores give the same file.
_METADATA = {".png": None, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
PLOT_SUFFIXES = tuple(_METADATA)
_MOST_NAMED_CLASSES = 40
_MOST_NUMBERED_CLASSES = 21


def plot(path: Path, results: Mapping[str, Scores], others: Mapping[str, Curve] | None = None) -> None:
    """The methods' precision-recall curves, with `others` for comparison, or their confusion matrices."""
    import matplotlib
    from matplotlib.figure import Figure

    curves = {name: scores.curve for name, scores in results.items() if isinstance(scores, BoundaryScores)}
    labelled = {name: scores for name, scores in results.items() if isinstance(scores, LabelScores)}
    if labelled and others:
        raise CaffeCompatError("--compare adds precision-recall curves, which label maps do not have")
    style: Any = {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": "caffe-compat"}
    with matplotlib.rc_context(style), warnings.catch_warnings(), atomic_path(path) as draft:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(6.5 * max(len(labelled), 1), 6.5), dpi=150, layout="constrained")
        if labelled:
            _draw_confusions(figure, labelled)
        else:
            _draw_curves(figure, {**curves, **(others or {})})
        figure.savefig(draft, metadata=_METADATA[path.suffix.lower()])


def _draw_curves(figure: Figure, curves: Mapping[str, Curve]) -> None:
    axes = figure.add_subplot(xlim=(0, 1), ylim=(0, 1), xlabel="Recall", ylabel="Precision", aspect="equal")
    for f in np.arange(1, 10) / 10:
        lowest = f / (2 - f)
        recall = np.linspace(lowest, 1, 200)
        axes.plot(recall, f * recall / (2 * recall - f), color="0.85", linewidth=0.8)
        axes.text(1.01, lowest, f"F {f:.1f}", color="0.5", fontsize=8, verticalalignment="center")
    for name, curve in sorted(curves.items(), key=lambda item: -item[1].best().f):
        best, reached = curve.best(), curve.recall > 0
        label = f"[ODS {best.f:.3f}] {_printable(name)}"
        (line,) = axes.plot(curve.recall[reached], curve.precision[reached], linewidth=2, label=label)
        axes.plot(best.recall, best.precision, "o", color=line.get_color())
    axes.legend(loc="lower left")


def _draw_confusions(figure: Figure, results: Mapping[str, LabelScores]) -> None:
    for place, (name, scores) in enumerate(results.items(), 1):
        title = f"{_printable(name)}: % of each true class, mean IoU {scores.whole.mean_iou:.3f}"
        axes = figure.add_subplot(1, len(results), place, title=title, xlabel="Predicted", ylabel="True")
        matrix, names = scores.whole.matrix, [_printable(label) for label in scores.names]
        percent = 100 * matrix[:, :-1] / np.maximum(matrix.sum(1, keepdims=True), 1)
        axes.imshow(percent, cmap="Blues", vmin=0, vmax=100)
        if len(names) <= _MOST_NAMED_CLASSES:
            axes.set_xticks(range(len(names)), names, rotation=45, horizontalalignment="right")
            axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(percent >= 0.5) if len(names) <= _MOST_NUMBERED_CLASSES else ():
            color = "white" if percent[row, column] > 50 else "black"
            axes.text(column, row, f"{percent[row, column]:.0f}", color=color, ha="center", va="center", fontsize=8)


def _printable(name: str) -> str:
    """Control characters are not allowed in SVG."""
    return "".join(char if char.isprintable() else "?" for char in name)
