"""Runs a study's tasks in worker processes, skipping those whose result exists, so that a study resumes."""

import logging
import multiprocessing
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import cv2
import torch

from caffe_compat.threads import core_count

logger = logging.getLogger(__name__)


class Task(NamedTuple):
    """A picklable `work` that writes `result` as its last step, and reads the files in `needs`."""

    result: Path
    work: Callable[[], None]
    needs: Sequence[Path] = ()


def run_tasks(tasks: Iterable[Task], jobs: int) -> None:
    """Run `jobs` tasks at a time, in the order given, except that each waits for the results that it needs."""
    waiting = {task.result: task for task in tasks if not task.result.exists()}
    running: dict[Future[None], Path] = {}
    began, threads = time.monotonic(), max(1, core_count() // jobs)
    # CUDA does not survive a fork.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _use_threads, (threads,)) as pool:
        while waiting or running:
            unfinished = {*waiting, *running.values()}
            ready = [task for task in waiting.values() if unfinished.isdisjoint(task.needs)]
            for task in ready[: jobs - len(running)]:
                running[pool.submit(waiting.pop(task.result).work)] = task.result
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                result, left = running.pop(future), len(waiting) + len(running)
                logger.info("%4.0f s, %d to go: %s/%s", time.monotonic() - began, left, result.parent.name, result.name)


def _use_threads(threads: int) -> None:
    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)
