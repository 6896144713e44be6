"""The threads that share a kernel's tasks.

A layer can take well under a millisecond, and waking a Python thread takes a tenth of that. So workers wait for the
next layer in machine code, and go back to sleep only when none comes.
"""

import ctypes
import logging
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from caffe_compat.backends.native.compiling import KERNEL, Kernel, Target, compiled
from caffe_compat.backends.native.memory import address, aligned
from caffe_compat.backends.native.simd import INT, Array, Code, Number, Pointer, Value

logger = logging.getLogger(__name__)

SCRATCH_WORDS = 2 << 20
# The slots of the shared state. Each counter has a cache line of its own, and there is a cursor for every thread.
_SLOTS_IN_LINE = 8
_UNCLAIMED, _FINISHED, _KERNEL, _ARGUMENTS, _TASKS, _BUSY, _CURSORS = 0, 8, 16, 17, 18, 19, 24
_LOOKS_BEFORE_SLEEP = 2000
_CALL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


def launch_entry(kernel: Kernel, tasks: int, arguments: Sequence[int]) -> list[int]:
    return [kernel.address, tasks, len(arguments), *arguments]


class Launches:
    """Kernels to run one after the other."""

    def __init__(self) -> None:
        self._words, self.is_shared = [0], False

    def add(self, kernel: Kernel, tasks: int, arguments: Sequence[int]) -> None:
        self._words += launch_entry(kernel, tasks, arguments)
        self._words[0] += 1
        self.is_shared |= tasks > 1

    @cached_property
    def table(self) -> ctypes.Array[ctypes.c_int64]:
        """Their number, and their entries."""
        return (ctypes.c_int64 * len(self._words))(*self._words)


class ThreadPool:
    """Hold `lock` while calling `run`."""

    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads, self.lock = target, threads, threading.RLock()
        self._serve, self._share = (
            _CALL(compiled(*each).address) for each in ((_work, target, False), (_share, target))
        )
        self._alone = compiled(_alone, target)
        self._state = aligned((2 * (_CURSORS + threads * _SLOTS_IN_LINE),)).view(np.int64)
        self._own_arguments = (ctypes.c_int64 * 4)(address(self._state), threads, compiled(_work, target, True).address)
        # Most kernels use little of this, and only what is used takes memory.
        self._scratch = [
            np.frombuffer(mmap.mmap(-1, SCRATCH_WORDS * 4, mmap.MAP_PRIVATE), np.float32) for _ in range(threads)
        ]
        self._addresses = [each.ctypes.data for each in self._scratch]
        self._executor = ThreadPoolExecutor(max(threads - 1, 1), "caffe-compat")
        self._workers: dict[int, Future[None]] = {}
        self._posted = 0

    def run(self, launches: Sequence[Launches]) -> None:
        """One list of launches on all threads, or several on a thread each. The caller needs no worker to turn up."""
        own, tables = (
            launches[0],
            (ctypes.c_int64 * len(launches))(*(ctypes.addressof(each.table) for each in launches)),
        )
        if len(launches) > 1:
            (own := Launches()).add(self._alone, len(launches), [ctypes.addressof(tables)])
        self._own_arguments[3] = ctypes.addressof(own.table)
        self._posted += 1
        for index in range(1, self.threads if own.is_shared else 1):
            if index not in self._workers or self._workers[index].done():
                try:
                    self._workers[index] = self._executor.submit(self._run_worker, index)
                except RuntimeError as error:  # no more threads can start, or Python is shutting down
                    logger.debug("Going on with fewer threads: %s", error)
        self._share(self._own_arguments, 0, self._addresses[0])

    def _run_worker(self, index: int) -> None:
        seen = None
        while seen != self._posted:  # a kernel may have been posted while this thread was on its way out
            seen = self._posted
            self._serve(self._own_arguments, index, self._addresses[index])


_pools: dict[tuple[Target, int], ThreadPool] = {}
os.register_at_fork(after_in_child=_pools.clear)
_lone_pools: dict[tuple[Target, int], SimpleQueue[ThreadPool]] = {}
os.register_at_fork(after_in_child=_lone_pools.clear)


def shared_pool(target: Target, threads: int) -> ThreadPool:
    """The same for all callers, since each pool costs every engine memory. `functools.cache` may make two at once."""
    key = target, threads
    return _pools.get(key) or _pools.setdefault(key, ThreadPool(target, threads))


@contextmanager
def lone_pool(target: Target, callers: int) -> Iterator[ThreadPool]:
    """Of the calling thread alone. So many `callers` may have one at a time, and others wait."""
    if (key := (target, callers)) not in _lone_pools:
        made = SimpleQueue[ThreadPool]()
        for _ in range(callers):
            made.put(ThreadPool(target, 1))
        _lone_pools.setdefault(key, made)
    idle = _lone_pools[key]
    pool = idle.get()
    try:
        yield pool
    finally:
        idle.put(pool)


class _PoolArguments(NamedTuple):
    state: Array
    threads: Number
    # The address of `_work` for the caller, and the table of the launches to run.
    lead: Array
    table: Array


class _Tables(NamedTuple):
    addresses: Array


def read_launch(code: Code, entry: Pointer) -> tuple[Pointer, Value, Pointer]:
    """Its kernel, its number of tasks and its arguments. An integer is two words."""
    return code.get(entry, 0), code.read_integer(entry, 1), entry + 6


@contextmanager
def _each_launch(code: Code, table: Pointer) -> Iterator[tuple[Pointer, Value, Pointer]]:
    with code.loop(code.read_integer(table, 0), [table + 2]) as launch:
        (entry,) = launch.values
        yield read_launch(code, entry)
        launch.values = [entry + (code.read_integer(entry, 2) + 3) * 2]


def call_kernel(code: Code, kernel: Pointer, arguments: Pointer, task: Value) -> None:
    function, numbers = (
        code.builder.bitcast(*each) for each in ((kernel.raw, KERNEL.as_pointer()), (arguments.raw, INT.as_pointer()))
    )
    code.builder.call(function, [numbers, task.raw, code.scratch.raw])


def _alone(code: Code, job: _Tables) -> None:
    """A task is all the launches of one table."""
    with _each_launch(code, code.get(job.addresses, code.task)) as (kernel, tasks, arguments), code.loop(tasks) as task:
        call_kernel(code, kernel, arguments, task.index)


def _share(code: Code, job: _PoolArguments) -> None:
    """Post each launch, and work on it until it is done. Meanwhile the workers stay awake."""
    builder = code.builder
    state, own = builder.bitcast(job.state.raw, INT.as_pointer()), code.value(builder.function.args[0])
    builder.store_atomic(INT(1), builder.gep(state, [INT(_BUSY)]), "release", 8)
    with _each_launch(code, job.table) as (kernel, tasks, arguments):
        is_shared = (tasks > 1) & (job.threads > 1)
        with builder.if_else(is_shared.raw) as (shared, alone):
            with shared:
                code.put(job.state, _KERNEL, kernel)
                code.put(job.state, _ARGUMENTS, arguments)
                builder.store(tasks.raw, builder.gep(state, [INT(_TASKS)]))
                call_kernel(code, job.lead, own, code.integer(0))
            with alone, code.loop(tasks) as task:
                call_kernel(code, kernel, arguments, task.index)
    builder.store_atomic(INT(0), builder.gep(state, [INT(_BUSY)]), "release", 8)


def _work(code: Code, job: _PoolArguments, leads: bool) -> None:
    """Claim tasks and run them. The caller returns when the job is done; a worker, after a spell with no task."""
    builder = code.builder

    def slot(index: Value | int) -> Any:
        return builder.gep(builder.bitcast(job.state.raw, INT.as_pointer()), [(code.integer(0) + index).raw])

    def read(index: int) -> Any:
        return builder.load_atomic(slot(index), "acquire", 8)

    # How often this thread has found nothing to do, and whose share of the tasks it looks at next.
    idle, turn = builder.alloca(INT), builder.alloca(INT)
    builder.store(INT(0), idle)
    if leads:
        with code.loop(job.threads) as thread:
            builder.store(INT(0), slot(thread.index * _SLOTS_IN_LINE + _CURSORS))
        builder.store_atomic(INT(0), slot(_FINISHED), "release", 8)
        builder.store_atomic(read(_TASKS), slot(_UNCLAIMED), "release", 8)
    look, claim, pick, work, wait, leave = (builder.append_basic_block() for _ in range(6))
    builder.branch(look)

    builder.position_at_end(look)
    unclaimed = read(_UNCLAIMED)
    builder.cbranch(builder.icmp_signed(">", unclaimed, INT(0)), claim, wait)

    builder.position_at_end(claim)
    builder.store(code.task.raw, turn)
    swap = builder.cmpxchg(slot(_UNCLAIMED), unclaimed, builder.sub(unclaimed, INT(1)), "seq_cst")
    builder.cbranch(builder.extract_value(swap, 1), pick, look)

    # One task is now this thread's, so the job cannot end and the state is safe to read. It is the next in the
    # thread's own share, whose inputs the thread's cache holds from the last layer, or else one of another's.
    builder.position_at_end(pick)
    owner, tasks = code.value(builder.load(turn)), code.value(read(_TASKS))
    builder.store(((owner + 1) % job.threads).raw, turn)
    taken = builder.atomic_rmw("add", slot(owner * _SLOTS_IN_LINE + _CURSORS), INT(1), "seq_cst")
    number = owner * tasks // job.threads + code.value(taken)
    builder.cbranch((number < (owner + 1) * tasks // job.threads).raw, work, pick)

    builder.position_at_end(work)
    arguments = builder.inttoptr(read(_ARGUMENTS), INT.as_pointer())
    builder.call(builder.inttoptr(read(_KERNEL), KERNEL.as_pointer()), [arguments, number.raw, code.scratch.raw])
    builder.atomic_rmw("add", slot(_FINISHED), INT(1), "seq_cst")
    builder.store(INT(0), idle)
    builder.branch(look)

    builder.position_at_end(wait)
    looks = builder.mul(builder.add(builder.load(idle), INT(1)), builder.sub(INT(1), read(_BUSY)))
    builder.store(looks, idle)
    progress, goal = (read(_FINISHED), read(_TASKS)) if leads else (looks, INT(_LOOKS_BEFORE_SLEEP))
    with builder.if_then(builder.icmp_signed("<", progress, goal)):
        code.call("sched_yield", ir.IntType(32))
        builder.branch(look)
    builder.branch(leave)
    builder.position_at_end(leave)
