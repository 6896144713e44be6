"""Turning off TF32, which GPUs use by default in place of float32."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_tf32_lock = threading.Lock()
# For each open `without_tf32` block, the settings from before the first of them.
_tf32_saved: list[list[str]] = []


@contextmanager
def without_tf32(device: object) -> Iterator[None]:
    """Meanwhile float32 on a GPU is true float32. Blocks may overlap in any order, on any threads.

    This sets only `fp32_precision`, as torch raises when that is mixed with its older `allow_tf32` flags.
    """
    if str(device) == "cpu":
        yield
        return
    backends: Any = torch.backends
    operations = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
    with _tf32_lock:
        _tf32_saved.append(_tf32_saved[0] if _tf32_saved else [each.fp32_precision for each in operations])
        for each in operations:
            each.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _tf32_lock:
            saved = _tf32_saved.pop()
            if not _tf32_saved:
                for each, precision in zip(operations, saved, strict=True):
                    each.fp32_precision = precision
