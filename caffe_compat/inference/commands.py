"""What `detect`, `segment` and `flow` write for each frame."""

from collections.abc import Callable
from pathlib import Path

from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import write_text
from caffe_compat.inference.detector import Detector
from caffe_compat.inference.frame_model import FrameModel
from caffe_compat.inference.jobs import Job
from caffe_compat.inference.records import Records
from caffe_compat.inference.running import FrameTask, run
from caffe_compat.inference.segmenter import Segmenter
from caffe_compat.inference.shots import Shot
from caffe_compat.media import Array
from caffe_compat.media.flow import FlowEstimator
from caffe_compat.media.flow_files import write_flow
from caffe_compat.media.images import write_image, write_labels
from caffe_compat.media.pictures import blend, flow_to_color

PICTURE_SUFFIXES = (".png", ".jpg", ".tif", ".webp", ".bmp")
MAP_SUFFIXES = (*PICTURE_SUFFIXES, ".npy")
DETECT_SUFFIXES = (*MAP_SUFFIXES, ".svg")
FLOW_SUFFIXES = (".flo", ".pfm", *MAP_SUFFIXES)


def detect(job: Job, detector: Detector, overlay: bool = False, invert: bool = False) -> None:
    if overlay and (invert or job.suffix == ".npy"):
        raise CaffeCompatError("--overlay paints on the picture, so it goes with neither --invert nor npy")
    if job.suffix == ".svg":
        if overlay or detector.style == "soft":
            raise CaffeCompatError(
                "svg files hold lines or a scribble, so they go with neither --style soft nor --overlay"
            )
        return run(job, _task(detector, lambda shot: detector.trace_shot(shot).svg(), write_text))

    def compute(shot: Shot) -> Array:
        boundaries = detector.process(shot)
        if job.suffix == ".npy":
            return 1 - boundaries if invert else boundaries
        return detector.picture(boundaries, shot.frame.image if overlay else None, invert)

    run(job, _task(detector, compute, write_image))


def segment(
    job: Job,
    segmenter: Segmenter,
    color: bool = False,
    overlay: bool = False,
    legend: Path | None = None,
    as_json: bool = False,
) -> None:
    """Class numbers, unless colours are asked for or the format would blur the numbers. `as_json` prints boxes."""
    if job.suffix == ".npy" and (color or overlay):
        raise CaffeCompatError("npy files hold class numbers; --color and --overlay need a picture or video format")
    colored = color or overlay or job.side_by_side or job.is_video or job.suffix == ".jpg"
    if legend:
        job.check_extra(legend, segmenter.given_files)

    def compute(shot: Shot) -> Array:
        labels = segmenter.process(shot)
        if as_json:
            records.add(shot, segmenter.objects(labels))
        return segmenter.picture(labels, shot.frame.image if overlay else None) if colored else labels

    with (records := Records(job.clips)).printed(as_json):
        run(job, _task(segmenter, compute, write_image if colored or job.suffix == ".npy" else write_labels))
    if legend:
        write_image(legend, segmenter.legend())


def flow(
    job: Job, estimate: FlowEstimator, kitti: bool = False, largest: float | None = None, overlay: bool = False
) -> None:
    """The flow from each frame to the next, as numbers or, in a picture or video format, through the colour wheel."""
    if kitti and job.suffix != ".png":
        raise CaffeCompatError("--kitti writes PNG files; add --format png")
    if kitti and job.side_by_side:
        raise CaffeCompatError("--kitti writes numbers, so it does not go with --side-by-side")
    colored = not kitti and job.suffix not in (".flo", ".pfm", ".npy")
    if (overlay or largest is not None) and not colored:
        raise CaffeCompatError("--overlay and --max-flow are for colour pictures; add --format png")
    if largest is not None and not largest > 0:
        raise CaffeCompatError(f"--max-flow is a length in pixels above 0, not {largest:g}")

    def compute(shot: Shot) -> Array:
        if shot.next is None:
            raise CaffeCompatError(f"{shot.frame.origin}: flow needs two or more frames, or a video")
        first, second = shot.frame.image, shot.next.image
        with located(shot.frame.origin):
            field = estimate(first, second)
        if not colored:
            return field
        return blend(first, flow_to_color(field, largest), 0.6) if overlay else flow_to_color(field, largest)

    run(
        job,
        FrameTask(compute, write_image if colored or job.suffix == ".npy" else write_flow, reach=1, skips_last=True),
    )


def _task[Result](
    model: FrameModel, compute: Callable[[Shot], Result], write: Callable[[Path, Result], None]
) -> FrameTask:
    return FrameTask(compute, write, model.reach, on_gpu=model.device != "cpu", also_reads=model.given_files)
