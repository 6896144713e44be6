"""Options of the commands that run a model on pictures and video, and the parsing of their values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from caffe_compat.allocation import keep_between_iterations
from caffe_compat.cli import options
from caffe_compat.errors import CaffeCompatError

if TYPE_CHECKING:
    from caffe_compat.inference.jobs import Job
    from caffe_compat.inference.preprocessing import Preprocessing

Inputs = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...",
        help="Pictures, folders, quoted globs, videos, pipes (- for stdin) or camera:0.",
        show_default=False,
    ),
]
Fps = Annotated[float | None, typer.Option(help="The rate of a video made from pictures. Default: 25.")]
Gap = Annotated[int, typer.Option(metavar="N", help="For slow motion: compare each frame with the one N frames on.")]
Blob = Annotated[str | None, typer.Option(help="Another blob than the model's default output.")]
Channel = Annotated[int | None, typer.Option(help="One channel of a blob that has several.")]
Sigmoid = Annotated[bool, typer.Option("--sigmoid", help="The blob holds logits: apply a sigmoid.")]
Overlay = Annotated[bool, typer.Option("--overlay", help="Paint the result on the picture.")]


@dataclass
class JobOptions:
    """What is read, and where the results go."""

    inputs: Inputs
    # A Path would lose a final slash.
    output: Annotated[
        str,
        typer.Option("--output", "-o", help="A folder, or one file such as out.png or out.mp4.", show_default=False),
    ]
    fps: Fps = None
    resume: Annotated[bool, typer.Option("--resume", help="Skip outputs that are already there.")] = False
    overwrite: options.Overwrite = False
    start: Annotated[str | None, typer.Option(metavar="TIME", help="Begin a video here: seconds, or as 1:30.5.")] = None
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Stop a video here.")] = None
    side_by_side: Annotated[bool, typer.Option("--side-by-side", help="Show each result beside its frame.")] = False
    mute: Annotated[bool, typer.Option("--mute", help="Leave out a video's sound.")] = False

    def job(self, suffixes: Sequence[str], format: str | None) -> Job:
        from caffe_compat.inference.jobs import Job
        from caffe_compat.media.video import Span

        span = Span(_seconds("--start", self.start) or Fraction(0), _seconds("--end", self.end))
        if span.end is not None and span.end <= span.start:
            raise CaffeCompatError("--end must be later than the start")
        plain = {name: value for name, value in vars(self).items() if name not in Span._fields}
        job = Job(suffixes=suffixes, format=format, span=span, **plain)
        if all(clip.is_video for clip in job.clips):
            keep_between_iterations()
        return job


@dataclass
class ColourOptions:
    """How a picture's values become the network's input."""

    mean: Annotated[
        str | None,
        typer.Option(help="Subtracted from 0-255 values: one number, three as B,G,R, or a .binaryproto or .npy file."),
    ] = None
    input_scale: Annotated[
        str | None, typer.Option(help="Multiplies after the mean: one number or three, such as 1/255.")
    ] = None
    channels: Annotated[
        str | None, typer.Option(help="bgr, rgb or grey. --mean and --input-scale follow this order.")
    ] = None

    def preprocessing(self, size: str | None = None) -> Preprocessing:
        from caffe_compat.inference.preprocessing import Preprocessing

        sides = re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size or "")
        if size is not None and not sides:
            raise CaffeCompatError(f"--size takes a width and a height, such as 480x360, not {size!r}")
        is_file = re.search(r"\.[A-Za-z]+$", self.mean or "")
        mean, scale = self.mean if is_file else numbers("--mean", self.mean), numbers("--input-scale", self.input_scale)
        return Preprocessing(mean, scale, self.channels, (int(sides[2]), int(sides[1])) if sides else None)


@dataclass
class NetworkOptions:
    """Where a network runs, what it is fed, and which blob is its result."""

    colours: ColourOptions
    resolution: Annotated[
        int | None, typer.Option(metavar="N", help="Run with the shorter side at N. Results keep the picture's size.")
    ] = None
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="Run the network at this size. Results keep the picture's.")
    ] = None
    blob: Blob = None
    device: options.Device = None
    precision: options.Precision = "exact"

    def keywords(self) -> dict[str, Any]:
        """For a `FrameModel`."""
        plain = {name: getattr(self, name) for name in ("device", "precision", "blob", "resolution")}
        return plain | {"preprocessing": self.colours.preprocessing(self.size)}


@dataclass
class FlowOptions:
    """Keywords of a `FrameModel`: the source of its flow."""

    flow: Annotated[
        str | None,
        typer.Option(help="A method or network as for `flow --model`, or a folder with each frame's flow file."),
    ] = None
    flow_weights: Annotated[Path | None, typer.Option(help="The weights of the --flow network.")] = None


@dataclass
class CueOptions(FlowOptions):
    """Keywords of a `FrameModel`: the sources of its flow and of its boundary channel."""

    boundaries: Annotated[str | None, typer.Option(help="For a boundary channel: a model, or a folder of maps.")] = None
    boundary_weights: Annotated[Path | None, typer.Option(help="The weights of the --boundaries model.")] = None


@dataclass
class MapOptions:
    """How a blob becomes a boundary map."""

    scales: Annotated[list[str] | None, typer.Option(help="Average over these scales, such as 0.5,1,1.5.")] = None
    channel: Channel = None
    sigmoid: Sigmoid = False

    def keywords(self) -> dict[str, Any]:
        """For a `Detector`: only those that were given."""
        values = vars(self) | {"scales": numbers("--scales", ",".join(self.scales) if self.scales else None)}
        return {name: value for name, value in values.items() if value is not None and value is not False}


def _seconds(option: str, text: str | None) -> Fraction | None:
    if text is None:
        return None
    if not re.fullmatch(r"([0-9]{1,9}:){0,2}([0-9]{1,9}\.?|[0-9]{0,9}\.[0-9]{1,9})", text.strip()):
        raise CaffeCompatError(f"{option} takes seconds, or a time such as 1:30 or 1:02:30.5, not {text!r}")
    return sum((Fraction(part) * 60**place for place, part in enumerate(reversed(text.split(":")))), Fraction(0))


def numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    """Numbers or fractions, parted by commas or blanks."""
    if text is None:
        return None
    try:
        parts = [part.partition("/") for part in re.split(r"[\s,]+", text.strip(" ,[]()"))]
        return tuple(float(above) / float(below if bar else 1) for above, bar, below in parts)
    except ValueError, ZeroDivisionError:
        raise CaffeCompatError(f"{option} takes numbers parted by commas, not {text!r}") from None
