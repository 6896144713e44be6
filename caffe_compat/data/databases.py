"""The data layers that read arrays: Data (LMDB), HDF5Data and MemoryData."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike

from caffe_compat.data.lists import read_list
from caffe_compat.data.samples import Samples
from caffe_compat.data.transform import TransformedSamples
from caffe_compat.errors import CaffeCompatError, import_extra, listing, suggest
from caffe_compat.files import explained
from caffe_compat.media import Array
from caffe_compat.media.images import decode_like_caffe
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.shapes import show_shape

_LMDB_FIELDS = {"source", "batch_size", "backend", "rand_skip", "force_encoded_color", "prefetch"}
# LMDB allows a process one handle on a database. Without locks, forked workers can read through it too.
_OPEN_DATABASES: WeakValueDictionary[Path, Any] = WeakValueDictionary()


def _refuse_augmentation(layer: Message) -> None:
    if layer.HasField("augment_param"):
        raise CaffeCompatError("augment_param is for SceneData and the layers that read lists of pictures")


class DatabaseSamples(TransformedSamples):
    """Datum records in the order of their keys."""

    def __init__(self, layer: Message, net: Message) -> None:
        super().__init__(layer, net)
        _refuse_augmentation(layer)
        settings = layer.data_param
        self.batch_size, self.random_skip, self.source = settings.batch_size, settings.rand_skip, Path(settings.source)
        if others := [field.name for field, _ in settings.ListFields() if field.name not in _LMDB_FIELDS]:
            raise CaffeCompatError(f"data_param's {listing(others)} is not supported")
        if not self.source.exists():
            raise CaffeCompatError(f"{self.source}: there is no such database")
        if (self.source / "CURRENT").exists():
            raise CaffeCompatError(f"{self.source}: LevelDB is not supported; make the database again as LMDB")
        self.lmdb = import_extra("lmdb", "lmdb", "a Data layer")
        try:
            self.database = _OPEN_DATABASES.get(self.source.resolve()) or self._open()
            with self.database.begin() as transaction:
                self.keys = list(transaction.cursor().iternext(values=False))
        except self.lmdb.Error as error:
            raise CaffeCompatError(f"{self.source}: not an LMDB database, or a damaged one ({error})") from error
        if not self.keys:
            raise CaffeCompatError(f"{self.source}: the database is empty")

    def _open(self) -> Any:
        database = self.lmdb.open(
            str(self.source), subdir=self.source.is_dir(), readonly=True, lock=False, max_spare_txns=0
        )
        _OPEN_DATABASES[self.source.resolve()] = database
        return database

    def __len__(self) -> int:
        return len(self.keys)

    def describe(self, index: int) -> str:
        return f"record {self.keys[index].decode(errors='replace')!r} of {self.source}"

    def sample(self, index: int, rng: np.random.Generator) -> Sequence[Array]:
        try:
            with self.database.begin() as transaction:
                datum = pb.Datum.FromString(transaction.get(self.keys[index]))
        except (DecodeError, self.lmdb.Error) as error:
            raise CaffeCompatError(f"{self.describe(index)} is not a Datum, or is damaged") from error
        picture, _ = self.transformed(self._picture(datum, index), rng, index)
        return (picture, np.array(datum.label, np.float32))[: len(self.layer.top)]

    def _picture(self, datum: Message, index: int) -> Array:
        if datum.encoded:
            in_color = self.transform.force_color or self.layer.data_param.force_encoded_color
            color = in_color if in_color or self.transform.force_gray else None
            return decode_like_caffe(datum.data, self.describe(index), color).transpose(2, 0, 1)
        shape = (datum.channels, datum.height, datum.width)
        values = np.frombuffer(datum.data, np.uint8) if datum.data else np.array(datum.float_data, np.float32)
        if min(shape) < 1 or values.size != shape[0] * shape[1] * shape[2]:
            raise CaffeCompatError(f"{self.describe(index)} is {show_shape(shape)} but holds {values.size} values")
        return values.reshape(shape)


class HDF5Samples(Samples):
    """Each top is the data set of its name, in every file of a list."""

    def __init__(self, layer: Message, net: Message) -> None:
        super().__init__(layer, net)
        _refuse_augmentation(layer)
        if layer.HasField("transform_param"):
            raise CaffeCompatError("HDF5Data takes no transform_param")
        settings = layer.hdf5_data_param
        self.batch_size, self.shuffle = settings.batch_size, settings.shuffle
        self.h5py = import_extra("h5py", "hdf5", "an HDF5Data layer")
        if Path(settings.source).is_file() and self.h5py.is_hdf5(settings.source):
            self.paths = [Path(settings.source)]
        else:
            self.paths = [line.file(line.fields(1)[0]) for line in read_list(settings.source)]
        self._open: dict[tuple[int, Path], list[Any]] = {}
        self.starts = [0, *accumulate(len(self._columns(path)[0]) for path in self.paths)]
        self._open.clear()
        if not len(self):
            raise CaffeCompatError(f"{settings.source}: its files hold no rows")

    def _columns(self, path: Path) -> list[Any]:
        key = (os.getpid(), path)  # a handle must not cross a fork
        if (columns := self._open.get(key)) is None:
            if len(self._open) >= 64:
                self._open.clear()
            with explained("read as HDF5", path):
                file = self.h5py.File(path, "r", locking=False)
            columns = self._open[key] = [self._column(file, top, path) for top in self.layer.top]
            if len({len(column) for column in columns}) > 1:
                counts = (f"{top!r} has {len(column)}" for top, column in zip(self.layer.top, columns, strict=True))
                raise CaffeCompatError(f"{path}: the numbers of rows differ: {listing(counts)}")
        return columns

    def _column(self, file: Any, top: str, path: Path) -> Any:
        column = file.get(top)
        if not isinstance(column, self.h5py.Dataset):
            raise CaffeCompatError(f"{path}: has no data set {top!r}, only {listing(file)}.{suggest(top, file)}")
        if not column.ndim or column.dtype.kind not in "biuf":
            raise CaffeCompatError(f"{path}: {top!r} is not an array of numbers")
        return column

    def __len__(self) -> int:
        return int(self.starts[-1])

    def _locate(self, index: int) -> tuple[Path, int]:
        number = bisect_right(self.starts, index) - 1
        return self.paths[number], index - self.starts[number]

    def describe(self, index: int) -> str:
        return "row {1} of {0}".format(*self._locate(index))

    def shapes(self) -> list[tuple[int, ...]]:
        shapes = [column.shape[1:] for column in self._columns(self.paths[0])]
        self._open.clear()
        return shapes

    def sample(self, index: int, rng: np.random.Generator) -> Sequence[Array]:
        path, row = self._locate(index)
        with explained("read", path):
            return [np.asarray(column[row], np.float32) for column in self._columns(path)]


class MemorySamples(Samples):
    """Arrays that the program hands over with `set_arrays`. As in Caffe, they are used as they are, and not copied."""

    reads_ahead = False

    def __init__(self, layer: Message, net: Message) -> None:
        super().__init__(layer, net)
        _refuse_augmentation(layer)
        settings = layer.memory_data_param
        self.batch_size, self.shape = settings.batch_size, (settings.channels, settings.height, settings.width)
        self.arrays: tuple[Array, Array] | None = None

    def set_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        data, labels = np.asarray(data), np.asarray(labels)
        if data.shape[1:] != self.shape or labels.size != len(data) or not len(data) or len(data) % self.batch_size:
            raise CaffeCompatError(
                f"{self.layer.name!r} takes Nx{show_shape(self.shape)} data and N labels, where N is a multiple of "
                f"{self.batch_size}, not {show_shape(data.shape)} and {show_shape(labels.shape)}"
            )
        self.arrays = data, labels.reshape(-1)

    def _require_arrays(self) -> tuple[Array, Array]:
        if self.arrays is None:
            raise CaffeCompatError("has no data yet; in Python, give it some with set_input_arrays(data, labels)")
        return self.arrays

    def __len__(self) -> int:
        return len(self._require_arrays()[0])

    def shapes(self) -> list[tuple[int, ...]]:
        return [self.shape, ()]

    def sample(self, index: int, rng: np.random.Generator) -> Sequence[Array]:
        return [np.asarray(array[index], np.float32) for array in self._require_arrays()]
