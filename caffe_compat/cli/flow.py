"""`caffe-compat flow`."""

from typing import Annotated

import typer

from caffe_compat.cli import frame_options as frames
from caffe_compat.cli import options


def command(
    *,
    files: frames.JobOptions,
    model: Annotated[
        str,
        typer.Option(
            "--model",
            "--method",
            help="dis-coarse, dis-fast, dis, dis-fine, dis-newton, raft, raft-small, or a network such as FlowNet.",
        ),
    ] = "dis",
    weights: options.Weights = None,
    format: Annotated[
        str | None, typer.Option("--format", help="flo (default), pfm, npy; in colour: png, jpg, mp4, mkv, webm...")
    ] = None,
    kitti: Annotated[bool, typer.Option("--kitti", help="Write KITTI's 16-bit PNG files.")] = False,
    max_flow: Annotated[
        float | None,
        typer.Option("--max-flow", help="The length that gets full colour. Default: each frame's longest."),
    ] = None,
    overlay: frames.Overlay = False,
    device: options.Device = None,
    precision: options.Precision = "exact",
    loading: options.ModelOptions,
) -> None:
    """Estimate optical flow from each frame to the next.

    Writes OUTPUT/<stem>.flo for every frame but the last, or colour pictures, or a video.

    Methods: dis is OpenCV's dense inverse search with its medium preset, at half size and on the CPU. dis-coarse works
    at quarter size, dis-fast with fewer patches and steps, and dis-fine at full size. dis-newton, which `motion`
    uses, is our quicker form of dis. raft and raft-small need the extra `raft`, reduce frames to one megapixel, and
    download torchvision's C_T_V2 weights, which have not seen Sintel; they are tested with seeded weights only. A
    network takes two pictures and gives two channels.

    Formats: flo, pfm and npy hold float32 pixels, x then y. --kitti holds flow under 512 pixels. Pictures and video
    show the Middlebury colour wheel, which flickers in a video unless --max-flow fixes its scale.
    """
    from caffe_compat.inference import commands
    from caffe_compat.inference.flow_estimators import open_flow

    job = files.job(commands.FLOW_SUFFIXES, format or ("png" if kitti else None))
    estimate = open_flow(model, weights, device, precision, **vars(loading))
    commands.flow(job, estimate, kitti, max_flow, overlay)
