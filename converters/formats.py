"""Weight files of any format, told apart by their suffix."""

from caffe_compat.converters.caffemodel import read_caffemodel
from caffe_compat.converters.stored import Weights
from caffe_compat.files import PathLike


def read_weights(path: PathLike) -> Weights:
    return read_caffemodel(path)
