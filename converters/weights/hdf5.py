"""Caffe's HDF5 weights (.caffemodel.h5): a data set /data/LAYER/INDEX for each blob."""

import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from caffe_compat.converters.weights.stored import Blob, Weights, numbered_blobs, require_plausible_size
from caffe_compat.errors import CaffeCompatError, import_extra, located
from caffe_compat.files import PathLike, write_bytes


def read_hdf5(path: PathLike) -> Weights:
    h5py = import_extra("h5py", "hdf5", f"{path}: reading HDF5 weights")
    found: defaultdict[str, dict[int, Blob]] = defaultdict(dict)
    with located(path):
        try:
            with h5py.File(path, "r", locking=False) as file:
                items: list[tuple[str, Any]] = []
                file.visititems(lambda name, item: items.append((name, item)))  # follows no link to another file
                sets = {
                    name: item for name, item in items if name.startswith("data/") and isinstance(item, h5py.Dataset)
                }
                require_plausible_size(sum(math.prod(item.shape) for item in sets.values()), Path(path).stat().st_size)
                for name, item in sets.items():
                    layer, _, index = name.removeprefix("data/").rpartition("/")
                    if item.external or item.is_virtual or item.dtype.kind != "f" or not (layer and index.isdecimal()):
                        raise CaffeCompatError(
                            f"{name!r} is not a blob of Caffe's, which is floats at data/LAYER/INDEX"
                        )
                    found[layer][int(index)] = np.asarray(item[()], np.float32)
        except (OSError, RuntimeError, ValueError, KeyError, TypeError) as error:
            raise CaffeCompatError(f"this HDF5 file is cut short or damaged ({error})") from None
        if not found:
            raise CaffeCompatError("this HDF5 file holds no weights of Caffe's, which are at data/LAYER/INDEX")
        return Weights({layer: numbered_blobs(blobs) for layer, blobs in found.items()}, str(path))


def write_hdf5(path: PathLike, weights: Weights) -> None:
    h5py = import_extra("h5py", "hdf5", f"{path}: writing HDF5 weights")
    content = io.BytesIO()  # the HDF5 library does not recover from a full disk
    with h5py.File(content, "w") as file:
        data = file.create_group("data")
        for key, blobs in weights.blobs.items():
            if {"", "."} & set(key.split("/")):
                raise CaffeCompatError(f"{path}: HDF5 cannot hold the layer name {key!r}; write .caffemodel instead")
            for index, blob in enumerate(blobs):
                if blob.size:
                    data[f"{key}/{index}"] = blob
    write_bytes(path, content.getvalue())
