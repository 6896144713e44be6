"""What is slow to work out, kept on disk under a digest of everything that went into them.

An entry is one .npz file, which appears atomically and carries checksums. So concurrent runs need no lock, and a cache
that is damaged, read-only or gone only costs time.
"""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import atomic_path, cache_folder, explained

logger = logging.getLogger(__name__)

MAX_CACHE_BYTES = 4 << 30
# Smaller files are hashed every time.
_WORTH_REMEMBERING = 4 << 20
# A file this young could change again without its times showing it.
_SETTLING_SECONDS = 2


@dataclass
class Entry:
    facts: dict[str, Any]
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)


def make_key(*parts: object) -> str:
    """A digest of the parts' reprs and of this package's code."""
    return hashlib.sha256(repr((_code_digest(), parts)).encode()).hexdigest()[:40]


def read(kind: str, key: str) -> Entry | None:
    path = _path(kind, key)
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        facts = json.loads(arrays.pop("facts").tobytes())
        if facts.pop("key") != key or facts.pop("arrays") != sorted(arrays):
            return None
    except Exception as error:  # damage can surface as almost any error of the zip, array or JSON reader
        logger.debug("%s is not usable: %r", path, error)
        return None
    with suppress(OSError):
        os.utime(path)  # the least recently used go first
    return Entry(facts, arrays)


def write(kind: str, key: str, entry: Entry) -> None:
    facts = json.dumps(entry.facts | {"key": key, "arrays": sorted(entry.arrays)}).encode()
    arrays: dict[str, Any] = {"facts": np.frombuffer(facts, np.uint8), **entry.arrays}
    try:
        with atomic_path(_path(kind, key)) as draft:
            np.savez(draft, **arrays)
    except CaffeCompatError as error:
        logger.debug("Not cached: %s", error)
    else:
        if kind == "graphs":  # a data set's entries are all needed again, in turn
            _evict(keep=_path(kind, key))


def cached_array(
    kind: str, recipe: object, sources: Iterable[Path], compute: Callable[[], NDArray[Any]]
) -> NDArray[Any]:
    """What `compute` gives. It runs again only if `recipe` or one of the `sources` changes."""
    key = hashlib.sha256(repr((recipe, list(map(_stamp, sources)))).encode()).hexdigest()[:40]
    entry = read(kind, key)
    if entry is None:
        entry = Entry({}, {"array": compute()})
        write(kind, key, entry)
    return entry.arrays["array"]


def _stamp(path: Path) -> tuple[object, ...]:
    with explained("read", path):
        status = path.stat()
    return path.resolve(), status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    """The SHA-256 of a file. For a large one it is remembered until the file's size, times or identity change."""
    with explained("read", path):
        status = path.stat()
        settled = time.time() - max(status.st_mtime, status.st_ctime) > _SETTLING_SECONDS
        key = make_key(_stamp(path)) if settled and status.st_size >= _WORTH_REMEMBERING else None
        if key and (known := read("graphs", key)):
            return str(known.facts["digest"])
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    if key:
        write("graphs", key, Entry({"digest": digest}))
    return digest


def _path(kind: str, key: str) -> Path:
    return cache_folder(kind) / f"{key}.npz"


def _evict(keep: Path) -> None:
    """Drafts that a killed process left behind grow old too, and go the same way."""
    found = []
    for path in keep.parent.glob("*.npz"):
        with suppress(OSError):
            found.append((path.stat(), path))
    total = 0
    for status, path in sorted(found, key=lambda each: -each[0].st_mtime):
        total += status.st_size
        if total > MAX_CACHE_BYTES and path != keep:
            with suppress(OSError):
                path.unlink()


@cache
def _code_digest() -> str:
    """Covers an edited checkout as well as a new release."""
    package, digest = Path(str(files("caffe_compat"))), hashlib.sha256()
    folders = [package / name for name in ("schema", "layers", "graph", "media", "backends", "inference")]
    # In a checkout this one lies beside the package.
    folders.append(Path(str(files("caffe_compat.converters"))))
    sources = [path for folder in folders for path in folder.rglob("*.py")]
    for path in sorted([*sources, *package.glob("*.py"), package / "schema" / "caffe.binpb"]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
