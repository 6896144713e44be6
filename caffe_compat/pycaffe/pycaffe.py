"""`caffe.pycaffe`, where BVLC defines these classes."""

from caffe_compat import pycaffe

__all__ = ["Net", "Timer", *(name for name in pycaffe.__all__ if name.endswith("Solver"))]  # noqa: F822
__getattr__ = pycaffe.__getattr__
