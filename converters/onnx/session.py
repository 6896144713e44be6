"""ONNX Runtime, with its failures as users' errors."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

from caffe_compat.errors import CaffeCompatError, import_extra

_FATAL = 4


class NotExportable(CaffeCompatError):
    """The network can still run on torch."""


def runtime(purpose: str) -> Any:
    return import_extra("onnxruntime", "onnxruntime", purpose)


def session_options(purpose: str) -> Any:
    options = runtime(purpose).SessionOptions()
    options.log_severity_level = _FATAL  # every failure is raised as well
    return options


@contextmanager
def runtime_errors(failure: str, kind: type[CaffeCompatError] = CaffeCompatError) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Its exceptions have no base class of their own.
        if not (type(error).__module__.startswith("onnxruntime") or type(error) in (RuntimeError, ValueError)):
            raise
        cause = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ [^(]*\([^)]*\)( const)? ?", "", str(error))
        raise kind(f"{failure}: {' '.join(cause.split())[:300]}") from error


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter and the quantiser warn about things that users cannot act on, and print graphs when they fail."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)
