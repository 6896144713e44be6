"""Weight files of any format. Their first bytes say how to read them, and their suffix how to write them."""

from pathlib import Path

from caffe_compat.converters.weights.caffemodel import read_caffemodel, refuse_stand_ins, write_caffemodel
from caffe_compat.converters.weights.hdf5 import read_hdf5, write_hdf5
from caffe_compat.converters.weights.normalisation import for_caffe_input
from caffe_compat.converters.weights.state_dicts import (
    read_checkpoint,
    read_safetensors,
    write_checkpoint,
    write_safetensors,
)
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.errors import CaffeCompatError, listing, located
from caffe_compat.files import PathLike, explained

CAFFE_SUFFIXES = (".caffemodel", ".h5")
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".pytorch")
WEIGHT_SUFFIXES = (*CAFFE_SUFFIXES, ".safetensors", *CHECKPOINT_SUFFIXES)

# The first byte of each field that a NetParameter may start with. Any other large file is refused unread.
_CAFFEMODEL_STARTS = b"\x0a\x12\x1a\x20\x22\x28\x32\x38\x42\xa2"


def read_weights(path: PathLike) -> Weights:
    """A caffemodel, its HDF5 form, safetensors or a PyTorch checkpoint, under Caffe's layer names."""
    with explained("read", path), Path(path).open("rb") as file:
        start = file.read(4096)
    suffix = Path(path).suffix.lower()
    if start.startswith(b"\x89HDF"):
        return read_hdf5(path)
    if start[4:9] == b"\0\0\0\0{":  # the end of the header's length, and the start of the header
        return read_safetensors(path)
    if start.startswith((b"PK\3\4", b"\x80\2")):
        return read_checkpoint(path)
    if suffix in WEIGHT_SUFFIXES[1:] or start[:1] not in _CAFFEMODEL_STARTS:
        with located(path):
            refuse_stand_ins(start)
            raise CaffeCompatError("not a file of weights, or a damaged one; copy or download it again")
    return read_caffemodel(path)


def write_weights(path: PathLike, weights: Weights, name: str = "", layout: str = "caffe") -> None:
    """`name` is the network's. `layout` names a state dict's keys: see `layouts.LAYOUTS`."""
    suffix = Path(path).suffix.lower()
    if suffix not in WEIGHT_SUFFIXES:
        raise CaffeCompatError(f"{path}: weights are written as {listing(WEIGHT_SUFFIXES)}")
    if layout != "torchvision":
        weights = for_caffe_input(weights)
    if suffix in CAFFE_SUFFIXES and layout != "caffe":
        raise CaffeCompatError(f"{path}: the layout {layout!r} is for .safetensors and .pt files")
    if suffix == ".caffemodel":
        write_caffemodel(path, weights, name)
    elif suffix == ".h5":
        write_hdf5(path, weights)
    else:
        (write_safetensors if suffix == ".safetensors" else write_checkpoint)(path, weights, layout)
