"""A parallel map for work that releases the GIL, and locks and thread pools that survive a fork."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import cv2

_after_fork: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()
_opencv_threads: list[int] = []
# Set while every core has a frame of its own. Sharing one frame's work would then only make threads wait.
keeps_to_one_core = ContextVar("keeps_to_one_core", default=False)


def core_count() -> int:
    """The cores that this process may use, within a container's quota too."""
    return max(cv2.getNumberOfCPUs(), 1)


def in_threads[Item, Result](
    work: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int | None = None,
    share: Callable[[Item], float] = lambda item: 0,
) -> Iterator[Result]:
    """`map` on all cores. It draws only a few items ahead, so memory stays flat however many there are.

    `share` is the part of a memory budget that an item takes. Items wait until theirs is free, or until they are alone.
    """
    workers = workers or core_count()
    pending: deque[tuple[Future[Result], float]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            needed = share(item)
            while pending and needed + sum(taken for _, taken in pending) > 1:
                yield pending.popleft()[0].result()
            pending.append((pool.submit(work, item), needed))
            while pending and (len(pending) > 2 * workers or pending[0][0].done()):  # a live source must not lag
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


def after_fork[Item](owner: Item, action: Callable[[Item], object]) -> None:
    """Have every forked child call `action(owner)`, for as long as `owner` lives."""
    _after_fork[owner] = action


def keep_after_fork[Item](owner: Item) -> Item:
    """A forked child never frees `owner`, whose destructor would wait for threads that only the parent has."""
    after_fork(owner, lambda kept: ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept)))
    return owner


class ProcessLock:
    """A reentrant lock that starts out free in another process, whether it is forked or pickled there."""

    def __init__(self) -> None:
        self._renew()
        after_fork(self, ProcessLock._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()
        self._holders: list[int] = []

    def __enter__(self) -> None:
        self._lock.acquire()
        self._holders.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() in self._holders:  # not so if this thread forked while holding it
            self._holders.pop()
            self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()


def _stop_opencv_pool() -> None:
    """It starts again on its next use, in the parent and in the child."""
    _opencv_threads.append(cv2.getNumThreads())
    cv2.setNumThreads(1)


def _restore_opencv_pool() -> None:
    cv2.setNumThreads(_opencv_threads.pop())


def _start_child() -> None:
    _restore_opencv_pool()
    for owner, action in list(_after_fork.items()):
        action(owner)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP would wait for the parent's threads; DataLoader's workers do the same


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_opencv_pool, after_in_parent=_restore_opencv_pool, after_in_child=_start_child)
