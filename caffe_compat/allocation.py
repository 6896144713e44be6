"""Keeping freed memory and compiled kernels for the next iteration or frame."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_between_iterations() -> None:
    """glibc gives each large block back at once, and the kernel must then map and clear it again at every step.

    This holds for the whole process, so it is for commands, not for library calls.
    """
    # oneDNN keeps 1,024 kernels, which a network that trains on crops of several sizes goes through in turn.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
