"""Progress lines in the log, for the long parts of a run that are not iterations."""

import logging
import time
from collections.abc import Iterable, Iterator

logger = logging.getLogger(__name__)


SECONDS_BETWEEN_LINES = 10.0


def with_progress[Item](items: Iterable[Item], total: int, task: str) -> Iterator[Item]:
    """Yields `items`, and logs now and then how many are done. A short task logs nothing."""
    began = logged = time.monotonic()
    for done, item in enumerate(items):
        if done and (now := time.monotonic()) - logged >= SECONDS_BETWEEN_LINES:
            logger.info("%s: %d of %d, about %.0f s left", task, done, total, (now - began) * (total - done) / done)
            logged = now
        yield item
