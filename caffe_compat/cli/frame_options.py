"""Options that `detect`, `segment` and `flow` share, and the parsing of their values."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from caffe_compat.errors import CaffeCompatError

if TYPE_CHECKING:
    from caffe_compat.inference.preprocessing import Preprocessing

Inputs = Annotated[
    list[str], typer.Argument(metavar="INPUT...", help="Pictures, folders, quoted globs or videos.", show_default=False)
]
Output = Annotated[
    Path, typer.Option("--output", "-o", help="A folder, or one file such as out.png or out.mp4.", show_default=False)
]
Blob = Annotated[str | None, typer.Option("--blob", help="Another blob than the model's default output.")]
Overlay = Annotated[bool, typer.Option("--overlay", help="Paint the result on the picture.")]
Fps = Annotated[float | None, typer.Option("--fps", help="The rate of a video made from pictures. Default: 25.")]
Resume = Annotated[bool, typer.Option("--resume", help="Skip outputs that are already there.")]
Flow = Annotated[
    str | None,
    typer.Option("--flow", help="A method or network as for `flow --model`, or a folder with each frame's flow file."),
]
FlowWeights = Annotated[Path | None, typer.Option("--flow-weights", help="The weights of the --flow network.")]
Mean = Annotated[
    str | None, typer.Option("--mean", help="Subtracted from 0-255 values: one number or three, as B,G,R.")
]
InputScale = Annotated[
    str | None, typer.Option("--input-scale", help="Multiplies after the mean: one number or three, such as 1/255.")
]
Channels = Annotated[
    str | None, typer.Option("--channels", help="bgr, rgb or grey. --mean and --input-scale follow this order.")
]
Size = Annotated[
    str | None, typer.Option("--size", metavar="WxH", help="Run the network at this size. Results keep the picture's.")
]


def numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    """Numbers or fractions, parted by commas or blanks."""
    if text is None:
        return None
    try:
        parts = [part.partition("/") for part in re.split(r"[\s,]+", text.strip(" ,[]()"))]
        return tuple(float(above) / float(below if bar else 1) for above, bar, below in parts)
    except (ValueError, ZeroDivisionError):
        raise CaffeCompatError(f"{option} takes numbers parted by commas, not {text!r}") from None


def preprocessing(mean: str | None, scale: str | None, channels: str | None, size: str | None) -> "Preprocessing":
    from caffe_compat.inference.preprocessing import Preprocessing

    sides = re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", size or "")
    if size is not None and not sides:
        raise CaffeCompatError(f"--size takes a width and a height, such as 480x360, not {size!r}")
    height_and_width = (int(sides[2]), int(sides[1])) if sides else None
    return Preprocessing(numbers("--mean", mean), numbers("--input-scale", scale), channels, height_and_width)
