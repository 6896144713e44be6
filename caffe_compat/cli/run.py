"""`caffe-compat run`."""

from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.cli import options

# Whatever follows the script is the script's.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    script: Annotated[
        Path,
        typer.Argument(
            help="A Python 3 script that says `import caffe`, or reads a Caffe model with cv2.dnn.", show_default=False
        ),
    ],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.", show_default=False)] = None,
    device: Annotated[
        str | None, typer.Option("--device", help="cpu, cuda or cuda:N, whatever mode the script sets.")
    ] = None,
    dialect: options.Dialect = None,
    plugins: options.Plugins = None,
) -> None:
    """Run an unchanged pycaffe or OpenCV script. Options for this command go before SCRIPT."""
    from caffe_compat.pycaffe.scripts import run_script

    run_script(script, arguments or [], device, dialect, plugins or [])
