"""`caffe-compat detect`."""

from typing import Annotated, Literal

import typer

from caffe_compat.cli import frame_options as frames
from caffe_compat.cli import options


def command(
    *,
    files: frames.JobOptions,
    model: options.Model = "edges",
    weights: options.Weights = None,
    format: Annotated[
        str | None,
        typer.Option("--format", help="png (default), jpg, tif, webp, bmp, npy (float32), svg, mp4, mkv, webm..."),
    ] = None,
    style: Annotated[
        Literal["soft", "lines", "scribble"] | None,
        typer.Option(help="A grey map (default), lines one pixel wide (default for svg), or bold strokes."),
    ] = None,
    overlay: frames.Overlay = False,
    invert: Annotated[bool, typer.Option("--invert", help="Dark boundaries on white.")] = False,
    nms: Annotated[bool, typer.Option("--nms", help="Thin boundaries, by non-maximum suppression.")] = False,
    threshold: Annotated[
        float | None, typer.Option("--threshold", help="0 to 1: cut a soft map here, or keep the lines that reach it.")
    ] = None,
    maps: frames.MapOptions,
    gap: frames.Gap = 1,
    cues: frames.FlowOptions,
    network: frames.NetworkOptions,
    loading: options.ModelOptions,
) -> None:
    """Find boundaries in pictures and video.

    Writes OUTPUT/<stem>.png for each picture or frame, or a video if OUTPUT is one. A motion model reads the pictures
    of a folder as frames in natural order.
    """
    from caffe_compat.inference import commands
    from caffe_compat.inference.detector import Detector

    job = files.job(commands.DETECT_SUFFIXES, format)
    source = loading.source(model, weights)
    style = style or ("lines" if job.suffix == ".svg" else "soft")
    keywords = maps.keywords() | network.keywords() | vars(cues)
    detector = Detector(source, style=style, nms=nms, threshold=threshold, gap=gap, **keywords)
    commands.detect(job, detector, overlay, invert)
