"""`caffe-compat detect`."""

from typing import Annotated

import typer

from caffe_compat.cli import frame_options as frames
from caffe_compat.cli import options


def command(
    inputs: frames.Inputs,
    output: frames.Output,
    model: options.Model = "edges",
    weights: options.Weights = None,
    format: Annotated[
        str | None,
        typer.Option("--format", help="png (default), jpg, tif, webp, bmp, npy (float32), mp4, mkv, webm..."),
    ] = None,
    overlay: frames.Overlay = False,
    invert: Annotated[bool, typer.Option("--invert", help="Dark boundaries on white.")] = False,
    nms: Annotated[bool, typer.Option("--nms", help="Thin boundaries, by non-maximum suppression.")] = False,
    threshold: Annotated[float | None, typer.Option("--threshold", help="Binary maps, cut at this, 0 to 1.")] = None,
    scales: Annotated[
        list[str] | None, typer.Option("--scales", help="Average over these scales, such as 0.5,1,1.5.")
    ] = None,
    flow: frames.Flow = None,
    flow_weights: frames.FlowWeights = None,
    device: options.Device = None,
    precision: options.Precision = "exact",
    resume: frames.Resume = False,
    fps: frames.Fps = None,
    blob: frames.Blob = None,
    channel: Annotated[int | None, typer.Option("--channel", help="One channel of a blob that has several.")] = None,
    sigmoid: Annotated[bool, typer.Option("--sigmoid", help="The blob holds logits: apply a sigmoid.")] = False,
    mean: frames.Mean = None,
    input_scale: frames.InputScale = None,
    channels: frames.Channels = None,
    size: frames.Size = None,
    dialect: options.Dialect = None,
    stages: options.Stages = None,
    level: options.Level = None,
    plugins: options.Plugins = None,
    partial: options.Partial = False,
    random_weights: options.RandomWeights = False,
) -> None:
    """Find boundaries in pictures and video.

    Writes OUTPUT/<stem>.png for each picture or frame, or a video if OUTPUT is one. A motion model reads the pictures
    of a folder as frames in natural order.
    """
    from caffe_compat.inference import commands
    from caffe_compat.inference.detector import Detector
    from caffe_compat.inference.jobs import Job
    from caffe_compat.models import ModelSource

    job = Job(inputs, output, commands.MAP_SUFFIXES, format, fps, resume)
    source = ModelSource.find(
        model,
        weights,
        dialect,
        level=level,
        stages=stages,
        plugins=plugins,
        partial=partial,
        random_weights=random_weights,
    )
    detector = Detector(
        source,
        device=device,
        precision=precision,
        scales=frames.numbers("--scales", ",".join(scales or ["1"])) or (),
        nms=nms,
        threshold=threshold,
        blob=blob,
        channel=channel,
        sigmoid=sigmoid,
        preprocessing=frames.preprocessing(mean, input_scale, channels, size),
        flow=flow,
        flow_weights=flow_weights,
    )
    commands.detect(job, detector, overlay, invert)
