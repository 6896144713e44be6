"""ONNX Runtime, with its failures as users' errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from caffe_compat.errors import CaffeCompatError, import_extra

_FATAL = 4


def runtime(purpose: str) -> Any:
    return import_extra("onnxruntime", "cpu", purpose)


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
