"""The error that users can cause, and helpers that word it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher, get_close_matches
from importlib import import_module
from typing import Any

# A name of this length may have two wrong letters and still count as a typo.
_LONG_NAME = 12


class CaffeCompatError(Exception):
    """Something that the user can put right. The message names the file, line or layer, and the cause."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a file, line or layer in front of the users' errors that the block raises."""
    try:
        yield
    except CaffeCompatError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name that `name` is a likely typo of, with a leading space; else empty."""
    by_lower_case, name = {candidate.lower(): candidate for candidate in known}, name.lower()
    for nearest in get_close_matches(name, by_lower_case):
        shared = sum(block.size for block in SequenceMatcher(None, name, nearest).get_matching_blocks())
        if max(len(name), len(nearest)) - shared <= (2 if len(name) >= _LONG_NAME else 1):
            return f" Did you mean {by_lower_case[nearest]!r}?"
    return ""


def listing(names: Iterable[object], most: int = 6) -> str:
    """Names joined by commas, cut short so that a message stays one readable line."""
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise CaffeCompatError(
            f"{purpose} needs {module} ({error}). In the caffe-compat folder, run: pip install '.[{extra}]'"
        ) from error
