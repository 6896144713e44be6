"""The options and the entry point of the commands that rerun a paper's tables."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.errors import CaffeCompatError
from caffe_compat.opencv import require_opencv
from caffe_compat.terminal import plain

Output = Annotated[Path, typer.Option("-o", "--output", help="For weights, scores and tables.md. Resumes.")]
Jobs = Annotated[int, typer.Option(min=1, max=64, help="Trainings at a time.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]


def run_command(command: Callable[..., None]) -> None:
    """Run `command` on this process's arguments, and show the study's progress but not that of each training."""
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(command)
    try:
        require_opencv()
        app()
    except CaffeCompatError as error:
        sys.exit(f"error: {plain(str(error))}")
