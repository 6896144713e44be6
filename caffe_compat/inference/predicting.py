"""What `predict` does: the predictions for each frame of its inputs, printed and perhaps drawn."""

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
from caffe_compat.inference.records import Records
from caffe_compat.inference.running import FrameTask, run
from caffe_compat.inference.shots import Shot, overlapped, shots
from caffe_compat.media.images import write_image

logger = logging.getLogger(__name__)


def predict(clips: Sequence[InputClip], predictor: Predictor, job: Job | None = None, as_json: bool = False) -> None:
    """`job` says where drawings go. What was found is printed even if some of the inputs could not be done."""
    records = Records(clips)

    def record(shot: Shot) -> list[Prediction]:
        image = shot.frame.image
        with located(shot.frame.origin):
            predictions = predictor(image)
        records.add(shot, predictions)
        return predictions

    on_gpu = predictor.network.engine.device != "cpu"
    with records.printed(as_json):
        if job:
            run(
                job,
                FrameTask(lambda shot: predictor.picture(record(shot), shot.frame.image), write_image, on_gpu=on_gpu),
            )
        else:
            _visit(clips, record, on_gpu)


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
