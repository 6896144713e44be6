"""What the commands that rerun a paper's tables share."""

import logging
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor

import typer

from caffe_compat.errors import CaffeCompatError
from caffe_compat.terminal import plain
from caffe_compat.threads import core_count


def run_command(command: Callable[..., None]) -> None:
    """Run it on this process's arguments. It shows the progress that modules of this folder log."""
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(command)
    try:
        app()
    except CaffeCompatError as error:
        sys.exit(f"error: {plain(str(error))}")


def worker_pool(jobs: int) -> ProcessPoolExecutor:
    """Fresh processes, as CUDA needs, that share the cores."""
    threads = max(1, core_count() // jobs)
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _use_threads, (threads,))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _use_threads(threads: int) -> None:
    import cv2
    import torch

    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)
