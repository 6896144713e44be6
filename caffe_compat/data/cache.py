"""Arrays that are slow to work out from files, kept on disk and shared by all loader processes."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import atomic_path, cache_folder, explained
from caffe_compat.media import Array


def cached(kind: str, recipe: object, sources: Iterable[Path], compute: Callable[[], Array]) -> Array:
    """What `compute` gives. It runs again only if `recipe` or one of the `sources` changes."""
    key = hashlib.sha256(repr((recipe, [_identity(source) for source in sources])).encode()).hexdigest()
    path = cache_folder(kind) / key[:2] / f"{key[2:32]}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(path))
    array = compute()
    with suppress(CaffeCompatError), atomic_path(path) as draft:  # a full or read-only cache costs only time
        np.save(draft, array)
    return array


def _identity(source: Path) -> tuple[str, int, int]:
    with explained("read", source):
        status = source.stat()
    return str(source.absolute()), status.st_size, status.st_mtime_ns
