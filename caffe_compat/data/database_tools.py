"""Caffe's convert_imageset and compute_image_mean: writing an LMDB database of pictures, and its mean."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from caffe_compat.data.databases import DatabaseSamples
from caffe_compat.data.lists import ListLine, read_list
from caffe_compat.errors import CaffeCompatError, import_extra, located
from caffe_compat.files import (
    PathLike,
    explained,
    output_file,
    read_bytes,
    refuse_overwriting,
    refuse_replacing,
    write_bytes,
)
from caffe_compat.media import MAX_PIXELS, Array
from caffe_compat.media.images import decode_like_caffe
from caffe_compat.schema.messages import pb
from caffe_compat.schema.shapes import Shape, show_shape
from caffe_compat.threads import in_threads

_RECORDS_PER_COMMIT = 64
_LONGEST_KEY = 511  # LMDB's limit


@dataclass(frozen=True)
class RecordFormat:
    """How a picture is stored. A `height` and `width` of 0 keep its size."""

    height: int = 0
    width: int = 0
    gray: bool = False
    encoded: bool = False
    # A format such as "png", which implies `encoded`. By default each file keeps its own.
    encode_type: str = ""

    def __post_init__(self) -> None:
        if bool(self.height) != bool(self.width):
            raise CaffeCompatError("give both --resize_height and --resize_width, or neither")
        if self.height * self.width > MAX_PIXELS:
            raise CaffeCompatError(f"{self.width}x{self.height} is over the limit of {MAX_PIXELS:,} pixels")

    def record(self, path: Path, label: int) -> tuple[bytes, Shape]:
        """A serialised Datum, and its picture's (C, H, W)."""
        content = read_bytes(path)
        picture = decode_like_caffe(content, str(path), not self.gray)
        if self.height:
            picture = np.atleast_3d(cv2.resize(picture, (self.width, self.height)))
        planes = picture.transpose(2, 0, 1)
        if self.encoded or self.encode_type:
            datum = pb.Datum(data=self._encode(picture, path, content), label=label, encoded=True)
        else:
            sizes = dict(zip(("channels", "height", "width"), planes.shape, strict=True))
            datum = pb.Datum(**sizes, data=planes.tobytes(), label=label, encoded=False)
        return datum.SerializeToString(), planes.shape

    def _encode(self, picture: Array, path: Path, content: bytes) -> bytes:
        """The file itself, if it is in the right format and a Data layer would decode it to this picture."""
        own = path.suffix.lower().replace("jpeg", "jpg")
        wanted = "." + self.encode_type.lower().lstrip(".").replace("jpeg", "jpg") if self.encode_type else own
        if wanted == own:
            decoded = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
            if decoded is not None and np.array_equal(np.atleast_3d(decoded), picture):
                return content
        try:
            written, encoded = cv2.imencode(wanted, picture)
        except cv2.error:
            written = False
        if not written:
            raise CaffeCompatError(f"cannot encode {path} as {wanted!r}; give --encode_type png or jpg")
        return encoded.tobytes()


def convert_imageset(
    root: PathLike,
    listfile: PathLike,
    target: Path,
    form: RecordFormat,
    shuffle: bool = False,
    check_size: bool = False,
) -> int:
    """Write the database, which appears only when it is complete, and give its number of records."""
    if os.path.lexists(target):
        raise CaffeCompatError(f"{target}: already exists; remove it, or choose another name")
    entries = [_entry(line, root) for line in read_list(listfile)]
    if shuffle:
        entries = [entries[index] for index in np.random.default_rng(0).permutation(len(entries))]

    def convert(entry: _Entry) -> tuple[bytes, Shape]:
        with located(entry.line.where):
            return form.record(entry.path, entry.label)

    def records() -> Iterator[tuple[bytes, bytes]]:
        first = None
        for index, (entry, (record, shape)) in enumerate(zip(entries, in_threads(convert, entries), strict=True)):
            first = first or shape
            if check_size and shape != first:
                raise CaffeCompatError(
                    f"{entry.line.where}: this picture is {show_shape(shape)}, but the first is {show_shape(first)}"
                )
            yield os.fsencode(f"{index:08d}_{entry.name}")[:_LONGEST_KEY], record

    _write_database(target, records())
    return len(entries)


def compute_image_mean(database: PathLike, output: PathLike | None = None, overwrite: bool = False) -> Array:
    """The (C, H, W) mean of a database's pictures. It is also written to `output`, as a binaryproto."""
    if output is not None:
        refuse_overwriting([output_file(output)], [database, Path(database, "data.mdb")])
        refuse_replacing([output], overwrite)
    layer = pb.LayerParameter(type="Data", top=["data"], data_param={"source": str(database), "batch_size": 1})
    samples, rng = DatabaseSamples(layer, pb.NetParameter()), np.random.default_rng(0)
    total = np.zeros(samples.sample(0, rng)[0].shape)
    for index in range(len(samples)):
        picture = samples.sample(index, rng)[0]
        if picture.shape != total.shape:
            raise CaffeCompatError(
                f"{samples.describe(index)} is {show_shape(picture.shape)}, but the first is "
                f"{show_shape(total.shape)}; make the database with --resize_height and --resize_width"
            )
        total += picture
    mean = total / len(samples)
    if output is not None:
        channels, height, width = mean.shape
        blob = pb.BlobProto(num=1, channels=channels, height=height, width=width, data=mean.ravel().tolist())
        write_bytes(output, blob.SerializeToString())
    return mean


@dataclass(frozen=True, slots=True)
class _Entry:
    line: ListLine
    name: str
    path: Path
    label: int


def _entry(line: ListLine, root: PathLike) -> _Entry:
    fields = list(filter(None, line.cells())) or line.text.rsplit(None, 1)
    if len(fields) != 2 or not re.fullmatch(r"[+-]?[0-9]{1,9}(\.0*)?", fields[1]):
        raise CaffeCompatError(f"{line.where}: expected a picture and then its label, a whole number")
    name = fields[0].strip('"')
    return _Entry(line, name, line.file(name, root), int(float(fields[1])))


def _write_database(target: Path, records: Iterable[tuple[bytes, bytes]]) -> None:
    lmdb, records = import_extra("lmdb", "lmdb", "convert_imageset"), iter(records)
    with explained("write", target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as folder:
            draft, room = Path(folder, "draft"), 1 << 20
            try:
                with lmdb.open(str(draft), sync=False) as database:
                    while batch := list(islice(records, _RECORDS_PER_COMMIT)):
                        # Twice the content, and a page for each record, is more than its tree takes.
                        room += sum(2 * len(record) + (1 << 14) for _, record in batch)
                        database.set_mapsize(room)
                        with database.begin(write=True) as transaction:
                            transaction.cursor().putmulti(batch)
                    database.sync(True)
            except lmdb.Error as error:
                raise CaffeCompatError(f"{target}: cannot write: {error}") from error
            draft.rename(target)
