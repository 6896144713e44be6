"""`caffe-compat segment`."""

from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.cli import frame_options as frames
from caffe_compat.cli import options


def command(
    *,
    files: frames.JobOptions,
    model: options.Model,
    weights: options.Weights = None,
    format: Annotated[
        str | None,
        typer.Option("--format", help="png (default), tif, webp, bmp, npy; in colour: jpg, mp4, mkv, webm..."),
    ] = None,
    color: Annotated[bool, typer.Option("--color", "--colour", help="Colours in place of class numbers.")] = False,
    overlay: frames.Overlay = False,
    legend: Annotated[
        Path | None, options.file_option("--legend", help="Write the colours' legend to this picture.")
    ] = None,
    classes: Annotated[
        Path | None, typer.Option("--classes", help="A line for each class: its name, and optionally #rrggbb.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Also print a box for each object, as `predict` does.")
    ] = False,
    gap: frames.Gap = 1,
    cues: frames.CueOptions,
    network: frames.NetworkOptions,
    loading: options.ModelOptions,
) -> None:
    """Label each pixel of pictures and video.

    Writes OUTPUT/<stem>.png with class numbers as grey values, or a coloured video if OUTPUT is one. Flow and boundary
    channels are computed from the neighbouring frames.
    """
    from caffe_compat.inference import commands
    from caffe_compat.inference.segmenter import Segmenter

    job = files.job(commands.MAP_SUFFIXES, format)
    segmenter = Segmenter(loading.source(model, weights), classes=classes, **network.keywords(), gap=gap, **vars(cues))
    commands.segment(job, segmenter, color, overlay, legend, as_json)
