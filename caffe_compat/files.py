"""Reading users' files, and writing ours so that nothing is lost or left half done."""

import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from caffe_compat.errors import CaffeCompatError, listing

PathLike = str | os.PathLike[str]

# In nanoseconds: any multiple of 100, which is the finest step that Windows stores, within a hundredth of a second.
_STAMP, _STAMP_PERIOD = 4_173_700, 10_000_000
_FILE_SUFFIX = re.compile(r"\.(?!v\d+$)([a-z][a-z0-9]{0,3}|3gp|7z|prototxt|caffemodel|safetensors|jsonl|pickle)", re.I)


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
            _mark_as_ours(draft, path)
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()


def _mark_as_ours(draft: Path, path: Path) -> None:
    """Set the last digits of the modification time to a known value, which any later edit changes.

    That suits every format and adds nothing to the folder. A disk with coarse times gets a hidden receipt instead.
    """
    status = draft.stat()
    with suppress(OSError):
        os.utime(draft, ns=(status.st_atime_ns, _stamped_time(status)))
    if (status := draft.stat()).st_mtime_ns != _stamped_time(status):
        receipt = _receipt(path, status)
        receipt.parent.mkdir(exist_ok=True)
        receipt.touch()


def _stamped_time(status: os.stat_result) -> int:
    return status.st_mtime_ns - status.st_mtime_ns % _STAMP_PERIOD + _STAMP


def _receipt(path: Path, status: os.stat_result) -> Path:
    return (
        path.with_name(".caffe-compat") / f"{zlib.crc32(os.fsencode(path.name))}-{status.st_size}-{status.st_mtime_ns}"
    )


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


def refuse_replacing(outputs: Iterable[PathLike], overwrite: bool = False) -> None:
    """Unless `overwrite`, stop if any output would replace a file that we did not write, or that has been changed."""
    found = ((path, path.stat()) for path in map(Path, outputs) if os.path.isfile(path))  # noqa: PTH113 (never raises)
    theirs = [
        path
        for path, status in found
        if status.st_size and status.st_mtime_ns != _stamped_time(status) and not _receipt(path, status).exists()
    ]
    if theirs and not overwrite:
        raise CaffeCompatError(
            f"{listing(theirs, 3)}: would be overwritten, and is not known as an earlier output; "
            "choose another place, or add --overwrite"
        )


def is_folder_name(path: PathLike) -> bool:
    """Whether `path` is a folder, or ends in a slash. A Path object has lost that slash."""
    return os.fspath(path).endswith(("/", os.sep)) or os.path.isdir(path)  # noqa: PTH112 (never raises)


def output_file(name: PathLike) -> Path:
    """The path of an output that can only be one file."""
    if is_folder_name(name):
        raise CaffeCompatError(f"{name}: this names a folder, but the output is one file")
    return Path(name)


def check_output_folder(path: PathLike) -> None:
    """Stop if `path` is a file, or a new name that was probably meant as one. A final slash says that it was not."""
    folder = Path(path)
    if os.fspath(path) == "-":
        raise CaffeCompatError("-: cannot write to standard output; name a file or folder")
    with explained("write", path):
        if folder.is_dir():
            return
        if folder.exists():
            raise CaffeCompatError(f"{path}: this is a file, but the output must be a folder")
    if _FILE_SUFFIX.fullmatch(folder.suffix) and not is_folder_name(path):
        raise CaffeCompatError(
            f"{path}: cannot write a {folder.suffix} file here; if you mean a folder, end its name with a slash"
        )


def natural_key(path: PathLike) -> list[tuple[str, int]]:
    """A sort key that puts frame2 before frame10, whatever the letter case."""
    pieces = re.findall(r"(\D*)(\d*)", os.fspath(path))
    return [(text.casefold(), int(digits or -1)) for text, digits in pieces] + [(os.fspath(path), 0)]


def visible_files(folder: PathLike, suffixes: Iterable[str], recursive: bool = False) -> list[Path]:
    """A folder's files with one of the lower-case `suffixes`, in natural order, without hidden files and folders."""
    folder, suffixes = Path(folder), frozenset(suffixes)
    with explained("list", folder):
        entries = sorted((entry for entry in folder.iterdir() if not entry.name.startswith(".")), key=natural_key)
    found = [entry for entry in entries if entry.suffix.lower() in suffixes and not (entry.is_dir() or entry.is_fifo())]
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
