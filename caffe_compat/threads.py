"""Spreading work that releases the GIL over all cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import cv2

Item = TypeVar("Item")
Result = TypeVar("Result")


def core_count() -> int:
    """The cores that this process may use, within a container's quota too."""
    return max(cv2.getNumberOfCPUs(), 1)


def in_threads(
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
