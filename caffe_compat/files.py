"""Reading users' files, and writing ours so that nothing is lost or left half done."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from caffe_compat.errors import CaffeCompatError

PathLike = str | os.PathLike[str]


@contextmanager
def explained(action: str, path: PathLike) -> Iterator[None]:
    """Turn the system's refusal to read or write `path` into a user's error."""
    try:
        yield
    except OSError as error:
        raise CaffeCompatError(f"{path}: cannot {action}: {error.strerror or error}") from error


def read_bytes(path: PathLike, limit: int | None = None) -> bytes:
    """A file's content, refused unread if it is longer than `limit` bytes."""
    with explained("read", path):
        if limit is not None and (size := Path(path).stat().st_size) > limit:
            raise CaffeCompatError(f"{path}: {size:,} bytes is over the limit of {limit:,} for this kind of file")
        return Path(path).read_bytes()


def read_text(path: PathLike, limit: int | None = None) -> str:
    """UTF-8 text without its BOM and with plain newlines. Other bytes, as in a Latin-1 comment, pass through."""
    text = read_bytes(path, limit).decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise CaffeCompatError(f"{path}: expected UTF-8 text, but this is a binary or UTF-16 file")
    return re.sub(r"\r\n?", "\n", text)


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """A hidden file with the same suffix to write to. It becomes `path` only if the block succeeds."""
    path = Path(path)
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    with explained("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()


def write_bytes(path: PathLike, content: bytes) -> None:
    with atomic_path(path) as draft:
        draft.write_bytes(content)


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "surrogateescape"))


def refuse_overwriting(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Stop if any output is one of the inputs, under whatever name or link."""

    def identities(paths: Iterable[PathLike]) -> dict[tuple[int, int], PathLike]:
        found = ((Path(path).stat(), path) for path in paths if Path(path).exists())
        return {(status.st_dev, status.st_ino): path for status, path in found}

    existing = identities(outputs)
    for clash in existing.keys() & identities(inputs).keys() if existing else ():
        raise CaffeCompatError(f"{existing[clash]}: this output would overwrite an input; choose another place")


def natural_key(path: PathLike) -> list[tuple[str, int]]:
    """A sort key that puts frame2 before frame10, whatever the letter case."""
    pieces = re.findall(r"(\D*)(\d*)", os.fspath(path))
    return [(text.casefold(), int(digits or -1)) for text, digits in pieces] + [(os.fspath(path), 0)]


def visible_files(folder: PathLike, suffixes: Iterable[str], recursive: bool = False) -> list[Path]:
    """A folder's files with one of the lower-case `suffixes`, in natural order, without hidden files and folders."""
    folder, suffixes = Path(folder), frozenset(suffixes)
    with explained("list", folder):
        entries = sorted((entry for entry in folder.iterdir() if not entry.name.startswith(".")), key=natural_key)
    found = [entry for entry in entries if entry.suffix.lower() in suffixes and not entry.is_dir()]
    for entry in entries if recursive else ():
        if entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):  # a link upwards never ends
            found += visible_files(entry, suffixes, recursive)
    return found


def cache_folder(kind: str) -> Path:
    """Where downloads or converted graphs are kept: under $CAFFE_COMPAT_CACHE, or the user's cache folder."""
    if root := os.environ.get("CAFFE_COMPAT_CACHE"):
        return Path(root) / kind
    from platformdirs import user_cache_path

    return user_cache_path("caffe-compat") / kind
