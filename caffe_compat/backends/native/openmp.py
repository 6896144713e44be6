"""Runs kernels on the OpenMP threads that torch has. Those spin after each operation, and would hold up ours."""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import Kernel, Target, compiled
from caffe_compat.backends.native.memory import Arena, Floats, address, aligned
from caffe_compat.backends.native.plan import Launch, Plan
from caffe_compat.backends.native.simd import INT, Array, Code, Value
from caffe_compat.backends.native.thread_pool import SCRATCH_WORDS, call_kernel, read_launch
from caffe_compat.threads import ProcessLock

# Guards the scratch memory.
_lock = ProcessLock()


class _Team(NamedTuple):
    launch: Array
    scratch: Array
    # Two integers: the threads that have joined, and the tasks that they have claimed.
    counts: Array


@cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def has_openmp() -> bool:
    """Whether this process has loaded an OpenMP runtime."""
    return hasattr(_process(), "GOMP_parallel")


class EagerPlan(Plan):
    """It runs each kernel as it is added, on blobs that lie channels-last in the caller's memory."""

    def __init__(self, target: Target, threads: int) -> None:
        super().__init__(target, threads, Arena(np.empty(0, np.float32)))

    def launch(self, kernel: Kernel, tasks: int, job: Any) -> None:
        team = _Team(self.encoded(Launch(kernel, tasks, job)), _scratch(self.threads), np.zeros(2, np.int64))
        arguments = (ctypes.c_int64 * len(team))(*map(address, team))
        with _lock:
            _process().GOMP_parallel(ctypes.c_void_p(compiled(_join, self.target).address), arguments, self.threads, 0)


@cache
def _scratch(threads: int) -> Floats:
    return aligned((threads, SCRATCH_WORDS), at_once=False)


def _join(code: Code, job: _Team) -> None:
    """What each thread runs. OpenMP passes only the job."""
    builder = code.builder

    def claim(counter: int) -> Value:
        place = builder.bitcast((job.counts + 2 * counter).raw, INT.as_pointer())
        return code.value(builder.atomic_rmw("add", place, INT(1), "seq_cst"))

    code.scratch = job.scratch + claim(0) * SCRATCH_WORDS
    kernel, tasks, arguments = read_launch(code, job.launch)
    with code.loop(tasks):
        task = claim(1)
        with code.only_if(task > tasks - 1):
            code.return_now()
        call_kernel(code, kernel, arguments, task)
