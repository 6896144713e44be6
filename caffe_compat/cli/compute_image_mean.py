"""`caffe-compat compute_image_mean`."""

from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.cli import options
from caffe_compat.cli.gflags import Backend


def command(
    input_db: Annotated[Path, typer.Argument(help="An LMDB database of pictures of one size.")],
    output_file: Annotated[str | None, typer.Argument(help="The binaryproto to write.", show_default=False)] = None,
    backend: Backend = "lmdb",
    overwrite: options.Overwrite = False,
) -> None:
    """Work out the mean picture of a database and each channel's mean, as Caffe's tool does."""
    from caffe_compat.data.database_tools import compute_image_mean

    for channel, plane in enumerate(compute_image_mean(input_db, output_file, overwrite)):
        print(f"mean_value channel [{channel}]: {plane.mean():.6g}")
