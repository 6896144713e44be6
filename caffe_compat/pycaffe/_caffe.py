"""`caffe._caffe`, BVLC's compiled module, from which scripts import classes by name."""

from typing import Any

from caffe_compat import pycaffe
from caffe_compat.layers.host_blob import Blob, BlobVec
from caffe_compat.pycaffe.solvers import Solver

__all__ = ["Blob", "BlobVec", "RawBlobVec", "Solver"]

# The type of a Python layer's `bottom` and `top`.
RawBlobVec = BlobVec


def __getattr__(name: str) -> Any:
    """The rest is as in `caffe` itself."""
    if name not in (*pycaffe.__all__, "__version__"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(pycaffe, name)
