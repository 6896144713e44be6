"""Compiling pixel loops with numba."""

from collections.abc import Callable
from typing import Any, cast

import numba


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use. The result lets other threads run, and is kept on disk if there is somewhere to write."""
    kernel = numba.njit(nogil=True, error_model="numpy")(function)
    try:
        kernel.enable_caching()
    except RuntimeError as error:
        if "no locator available" not in str(error):  # numba's words when there is no writable folder
            raise
    return cast(Function, kernel)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A step of a compiled function, pasted into it so that the call costs nothing."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))
