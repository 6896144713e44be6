"""What a fine-tuning run ends with: its scores, a sheet of examples, and the commands that use the result."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from caffe_compat.data.samples import spread
from caffe_compat.finetuning.examples import Example
from caffe_compat.inference.preprocessing import Preprocessing
from caffe_compat.media import Map, Picture
from caffe_compat.media.images import resize, to_bytes
from caffe_compat.media.pictures import overlay_map, text_font
from caffe_compat.models import ModelSource

_TITLES = ("Held-out picture", "Its labels", "Before", "After")
_ROWS, _SIDE, _GAP, _HEADER = 4, 360, 6, 30


@dataclass(frozen=True)
class FinetuneResult:
    """What `finetune` did. Printing it gives the command's report.

    Attributes:
        weights: The file that was written.
        sheet: A picture of held-out examples, before and after.
        before: The ODS of the starting weights on the held-out pictures.
        after: The ODS of the weights that were written. It equals `before` if training did not help.
        held_out: The pictures that were scored, and not learned from.
        iterations: How many training steps were made.
        commands: Command lines that run and export the result.
    """

    weights: Path
    sheet: Path
    before: float
    after: float
    held_out: tuple[Path, ...]
    iterations: int
    commands: tuple[str, ...]

    @property
    def improved(self) -> bool:
        """Whether the file holds better weights than those that the run started from."""
        return self.after > self.before

    def __str__(self) -> str:
        count = len(self.held_out)
        score = f"ODS on {count} held-out picture{'s' * (count > 1)}: {self.before:.3f} before, {self.after:.3f} after."
        if not self.improved:
            return (
                f"{score}\nThe result is no better, so {self.weights} holds the starting weights unchanged.\n"
                f"See in {self.sheet} whether the labels were read as you meant; then try more pictures or minutes."
            )
        lines = [score, f"Wrote {self.weights}, and examples in {self.sheet}.", "To run it, and to export it:"]
        return "\n".join([*lines, *(f"  {command}" for command in self.commands)])


def commands(
    source: ModelSource,
    weights: Path,
    pictures: Path,
    preprocessing: Preprocessing,
    blob: str | None,
    **map_options: object,
) -> tuple[str, str]:
    """The command lines of `detect` and `export`. `map_options` are those that only the first takes."""

    def words(options: dict[str, object]) -> list[str]:
        spelt = []
        for name, value in options.items():
            if value is not None and value is not False:
                text = ",".join(f"{each:.8g}" for each in value) if isinstance(value, tuple) else str(value)
                spelt += [f"--{name}"] if value is True else [f"--{name}", text]
        return spelt

    shared = words({"model": source.name, "weights": weights, "blob": blob})
    shared += words({"dialect": source.dialect, "level": source.level})
    shared += [word for stage in source.stages for word in ("--stage", stage)]
    shared += [word for plugin in source.plugins for word in ("--plugin", str(plugin))]
    shared += words(
        {"mean": preprocessing.mean, "input-scale": preprocessing.scale, "channels": preprocessing.channels}
    )
    size = preprocessing.size and "x".join(map(str, preprocessing.size[::-1]))
    detect = ["detect", str(pictures), "-o", "out", *shared, *words({"size": size, **map_options})]
    export = ["export", "-o", str(weights.with_suffix(".onnx")), *shared]
    return shlex.join(["caffe-compat", *detect]), shlex.join(["caffe-compat", *export])


def example_sheet(examples: Sequence[Example], before: Sequence[Map], after: Sequence[Map]) -> Picture:
    """A row for each of a few examples, with a column for each of `_TITLES`. Unknown pixels are red."""
    rows = [_row(examples[index], before[index], after[index]) for index in spread(len(examples), _ROWS)]
    step = max(*(row[0].shape[1] for row in rows), 150) + _GAP
    sheet = Image.new("RGB", (len(_TITLES) * step + _GAP, _HEADER + sum(len(row[0]) + _GAP for row in rows)), "white")
    for column, title in enumerate(_TITLES):
        ImageDraw.Draw(sheet).text((_GAP + column * step, _GAP), title, "black", text_font(16))
        top = _HEADER
        for row in rows:
            sheet.paste(Image.fromarray(row[column]), (_GAP + column * step, top))
            top += len(row[column]) + _GAP
    return np.asarray(sheet)


def _row(example: Example, before: Map, after: Map) -> list[Picture]:
    picture, truth = example.picture, example.truth
    zoom = _SIDE / max(picture.shape[:2])
    pen = np.ones((max(round(1.5 / zoom), 1),) * 2, np.uint8)
    labels = overlay_map(
        picture // 2, np.asarray(cv2.dilate(truth.annotators.astype(np.uint8).max(0), pen), np.float32)
    )
    if truth.known is not None:
        labels = overlay_map(labels, np.float32(0.5) * ~truth.known, (255, 0, 0))
    size = [max(round(side * zoom), 1) for side in picture.shape[:2]]
    return [resize(cell, *size) for cell in (picture, labels, to_bytes(before), to_bytes(after))]
