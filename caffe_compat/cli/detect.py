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

    Inputs: JPEG, PNG, WebP, TIFF, BMP, GIF, PNM, JPEG 2000, AVIF and HEIC. Of several pages, the first is read. EXIF
    rotation is applied, ICC profiles are not, and transparent parts lie on white. A folder gives its pictures and those
    of its subfolders, without hidden files or the output folder, and its videos only if it has no pictures. In a quoted
    glob, `**` goes through subfolders. Camera raw, EXR, JPEG XL and PSD are reported as unreadable, or only bring a
    warning if a readable file has their name.

    Deep pictures become 8-bit, each on its own. White is the top of the narrowest range that holds the picture: 1, or
    8, 10, 12, 14 or 16 bits. Other ranges are stretched. The highest and lowest 0.1% of values do not count, and NaN is
    black.

    Videos: mp4, m4v, mov, 3gp, 3g2, f4v, mkv, webm, avi, mpg, mpeg, vob, ts, mts, m2ts, m2t, wmv, asf, flv, ogv and
    y4m. Frames come upright and with square pixels; HDR is not tone-mapped. An animated GIF is a video if you name it
    and the output is not one picture. Frames keep their numbers under --start, so those before it are still decoded.
    Three or more pictures that you name in alphabetical order are put in natural order.

    Outputs: OUTPUT is one file if its suffix names a format, and else a folder; a final slash makes it one. No two
    inputs share an output: x/a.jpg and y/a.jpg give x/a.png and y/a.png, a.jpg and a.png give a.jpg.png and a.png.png,
    and clip.mp4 gives clip_000000.png and so on. Video is H.264, or VP9 in webm, with sound as stereo AAC or Opus. An
    odd width or height takes H.264's 4:4:4 colour, which some players lack. An avi file rounds times to a fixed rate.

    Blobs: the default is the one that model_info names, or else the last layer's. If that is a loss, it is the loss's
    input, with a sigmoid where the loss has one. A blob that is no probability can only be written as npy. A coarse
    blob is interpolated at the stride and offset that its layers give it; where those are unknown, one whole stride
    must give both of its sides. A blob that leaves more than two strides of the picture uncovered is an error. On a
    coarse map, --nms finds the ridges at the map's resolution and draws them one pixel wide.

    Size: the network runs at --resolution or --size; else at model_info's width and height, or the one size that it
    takes; else at the picture's size, up to model_info's max_resolution, or 512 for a scribble. --scales needs a
    network without a set size.

    Lines: a line is kept if it reaches --threshold somewhere, and is followed until it fades to 60% of that. The
    default is 60% of the brightness of the map's strong lines, and at least 0.15. A scribble's strokes are 12 pixels
    wide for each 512 of the shorter side. In SVG, each path starts near the end of the one before, goes straight on at
    junctions, and is closed if it is a loop.
    """
    from caffe_compat.inference import commands
    from caffe_compat.inference.detector import Detector

    job = files.job(commands.DETECT_SUFFIXES, format)
    source = loading.source(model, weights)
    style = style or ("lines" if job.suffix == ".svg" else "soft")
    keywords = maps.keywords() | network.keywords() | vars(cues)
    detector = Detector(source, style=style, nms=nms, threshold=threshold, gap=gap, **keywords)
    commands.detect(job, detector, overlay, invert)
