"""`caffe-compat segment`."""

from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.cli import frame_options as frames
from caffe_compat.cli import options


def command(
    inputs: frames.Inputs,
    output: frames.Output,
    model: options.Model,
    weights: options.Weights = None,
    format: Annotated[
        str | None,
        typer.Option("--format", help="png (default), tif, webp, bmp, npy; in colour: jpg, mp4, mkv, webm..."),
    ] = None,
    color: Annotated[bool, typer.Option("--color", "--colour", help="Colours in place of class numbers.")] = False,
    overlay: frames.Overlay = False,
    legend: Annotated[Path | None, typer.Option("--legend", help="Write the colours' legend to this picture.")] = None,
    classes: Annotated[
        Path | None, typer.Option("--classes", help="A line for each class: its name, and optionally #rrggbb.")
    ] = None,
    boundaries: Annotated[
        str | None, typer.Option("--boundaries", help="For a boundary channel: a model, or a folder of maps.")
    ] = None,
    boundary_weights: Annotated[
        Path | None, typer.Option("--boundary-weights", help="The weights of the --boundaries model.")
    ] = None,
    flow: frames.Flow = None,
    flow_weights: frames.FlowWeights = None,
    device: options.Device = None,
    precision: options.Precision = "exact",
    resume: frames.Resume = False,
    fps: frames.Fps = None,
    blob: frames.Blob = None,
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
    """Label each pixel of pictures and video.

    Writes OUTPUT/<stem>.png with class numbers as grey values, or a coloured video if OUTPUT is one. Flow and boundary
    channels are computed from the neighbouring frames.
    """
    from caffe_compat.inference import commands
    from caffe_compat.inference.jobs import Job
    from caffe_compat.inference.segmenter import Segmenter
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
    segmenter = Segmenter(
        source,
        device=device,
        precision=precision,
        classes=classes,
        blob=blob,
        preprocessing=frames.preprocessing(mean, input_scale, channels, size),
        flow=flow,
        flow_weights=flow_weights,
        boundaries=boundaries,
        boundary_weights=boundary_weights,
    )
    commands.segment(job, segmenter, color, overlay, legend)
