"""What `predict` does: the predictions for each frame of its inputs, printed and perhaps drawn."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.inference.clips import InputClip
from caffe_compat.inference.jobs import Job
from caffe_compat.inference.network import UnsuitableModel
from caffe_compat.inference.predictor import Prediction, Predictor
from caffe_compat.inference.progress import FrameProgress
from caffe_compat.inference.running import FrameTask, run
from caffe_compat.inference.shots import Shot, overlapped, shots
from caffe_compat.media.images import write_image
from caffe_compat.terminal import print_table

logger = logging.getLogger(__name__)


def predict(clips: Sequence[InputClip], predictor: Predictor, job: Job | None = None, as_json: bool = False) -> None:
    """`job` says where drawings go. What was found is printed even if some of the inputs could not be done."""
    places, entries = {id(clip): place for place, clip in enumerate(clips)}, {}

    def record(shot: Shot) -> list[Prediction]:
        image, clip, index = shot.frame.image, shot.clip, shot.frame.number
        assert clip
        with located(shot.frame.origin):
            predictions = predictor(image)
        source = {"file": str(clip.files[0]), "frame": index} if clip.is_video else {"file": str(clip.files[index])}
        entries[places[id(clip)], index] = source | {"predictions": predictions}
        return predictions

    on_gpu = predictor.network.engine.device != "cpu"
    try:
        if job:
            run(
                job,
                FrameTask(lambda shot: predictor.picture(record(shot), shot.frame.image), write_image, on_gpu=on_gpu),
            )
        else:
            _visit(clips, record, on_gpu)
    finally:
        if entries:
            (_print_json if as_json else _print_table)([entries[place] for place in sorted(entries)])


def _visit(clips: Sequence[InputClip], work: Callable[[Shot], object], on_gpu: bool) -> None:
    """As in a job, a picture or video that cannot be done is reported and the rest go on; then this raises."""
    failures, is_only_input = [], len(clips) == len(clips[0].files) == 1

    def attempt(action: Callable[[Any], object], item: Shot | InputClip) -> None:
        try:
            action(item)
        except CaffeCompatError as error:
            if is_only_input or isinstance(error, UnsuitableModel):
                raise
            failures.append(str(error))

    def visit(clip: InputClip) -> None:
        each = work if clip.is_video else partial(attempt, work)
        for _ in overlapped(each, shots(clip.frames(), clip), on_gpu):
            bar.advance()

    with (bar := FrameProgress(clips, wanted=not is_only_input or clips[0].is_video)):
        for clip in clips:
            attempt(visit, clip)
    for failure in failures:
        logger.warning("skipped %s", failure)
    if failures:
        raise CaffeCompatError(f"{len(failures)} of the inputs could not be done")


def _print_json(entries: Sequence[dict[str, Any]]) -> None:
    print("[" + ",\n ".join(map(json.dumps, entries)) + "]")


def _print_table(entries: Sequence[dict[str, Any]]) -> None:
    rows = []
    for entry in entries:
        source = {name: entry[name] for name in ("file", "frame") if name in entry}
        for each in entry["predictions"] or [{"label": "(nothing)"}]:
            rows.append(row := source | each)
            if "score" in row:
                row["score"] = f"{row['score']:.4f}"
            if "box" in row:
                row["box"] = " ".join(f"{side:.0f}" for side in row["box"])
    header = [name for name in ("file", "frame", "class", "label", "score", "box") if any(name in row for row in rows)]
    print_table(header, ([row.get(name, "") for name in header] for row in rows), ("frame", "class", "score"))
