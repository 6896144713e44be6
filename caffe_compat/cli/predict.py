"""`caffe-compat predict`."""

from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.cli import frame_options as frames
from caffe_compat.cli import options
from caffe_compat.errors import CaffeCompatError


def command(
    *,
    inputs: frames.Inputs,
    model: options.Model,
    weights: options.Weights = None,
    labels: Annotated[Path | None, typer.Option(help="A line for each class, or a labelmap prototxt.")] = None,
    top: Annotated[int | None, typer.Option(help="The most for a picture. Default: 5 classes, or all boxes.")] = None,
    threshold: Annotated[float | None, typer.Option(help="The least score. Default: 0, or 0.5 for boxes.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", help="Also draw: to a folder, or one file such as out.jpg or out.mp4."),
    ] = None,
    format: Annotated[
        str | None, typer.Option("--format", help="png (default), jpg, tif, webp, bmp, mp4, mkv, webm...")
    ] = None,
    fps: frames.Fps = None,
    overwrite: options.Overwrite = False,
    network: frames.NetworkOptions,
    loading: options.ModelOptions,
) -> None:
    """Print a classifier's best classes, or a detector's boxes, for pictures and video.

    Labels: a name on each line; synset_words.txt, whose ids are dropped; numbered lines such as "1 person" or "1:
    person"; a list or dictionary, as JSON or Python; or a labelmap, whose display_name is preferred. A detector's list
    may leave out the background. Without labels, the names are those in model_info, or else the class numbers.

    Scores that do not come from a Softmax or a Sigmoid are taken as logits. They get a softmax, or a sigmoid if there
    is only one, if a sigmoid loss reads them, or if model_info says `logits: true`. A single score is that of class 1
    against class 0.

    A --mean picture of the network's own size is subtracted pixel by pixel, as in Caffe. Of any other, each channel's
    average is used.
    """
    from caffe_compat.inference.clips import find_clips
    from caffe_compat.inference.commands import PICTURE_SUFFIXES
    from caffe_compat.inference.jobs import Job
    from caffe_compat.inference.predicting import predict
    from caffe_compat.inference.predictor import Predictor

    if output is None and (format or fps is not None):
        raise CaffeCompatError("--format and --fps are for drawings; say where those go with -o")
    job = None if output is None else Job(inputs, output, PICTURE_SUFFIXES, format, fps, overwrite=overwrite)
    clips = job.clips if job else find_clips(inputs)
    source = loading.source(model, weights)
    predict(clips, Predictor(source, labels=labels, top=top, threshold=threshold, **network.keywords()), job, as_json)
