"""The processor's limit: multiply-adds that touch no memory, on all cores."""

import timeit
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from caffe_compat.backends.devices import thread_count
from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.memory import address
from caffe_compat.backends.native.simd import Array, Code, Value
from caffe_compat.backends.native.thread_pool import Launches, shared_pool

# Enough sums to hide the latency of a multiply-add.
_SUMS, _STEPS = 12, 1 << 18
# So many that a thread that starts late costs little.
_TASKS_A_THREAD = 64


class _Job(NamedTuple):
    values: Array


def _multiply_add(code: Code, job: _Job, steps: int) -> None:
    factor = code.load(job.values)
    with code.loop(steps, [code.load(job.values + index) for index in range(_SUMS)]) as step:
        step.values = [each * factor + factor for each in step.values]
    code.store(code.scratch, reduce(Value.__add__, step.values))


def multiply_adds_a_second() -> float:
    target, threads, values, launches = Target.here(), thread_count(), np.full(64, 0.5, np.float32), Launches()
    launches.add(compiled(_multiply_add, target, _STEPS), tasks := threads * _TASKS_A_THREAD, [address(values)])
    # The best of many, since other work can only slow it down.
    seconds = min(timeit.repeat(partial(shared_pool(target, threads).run, [launches]), number=1, repeat=50))
    return tasks * _SUMS * _STEPS * target.lanes / seconds
