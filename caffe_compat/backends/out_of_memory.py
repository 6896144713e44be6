"""Turning a failed allocation into advice."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from caffe_compat.errors import CaffeCompatError


@contextmanager
def out_of_memory_explained(advice: str) -> Iterator[None]:
    """Also where the network has already reported the failure as a fault of the layer that met it."""
    try:
        yield
    except (CaffeCompatError, RuntimeError, MemoryError) as error:
        cause: BaseException | None = error
        while isinstance(cause, CaffeCompatError):
            cause = cause.__cause__
        if isinstance(cause, torch.OutOfMemoryError):
            raise CaffeCompatError(f"the GPU is out of memory; {advice}") from error
        # On a CPU, torch raises a plain RuntimeError.
        if isinstance(cause, MemoryError) or (isinstance(cause, RuntimeError) and "DefaultCPUAllocator" in str(cause)):
            raise CaffeCompatError(f"this machine is out of memory; {advice}") from error
        raise
