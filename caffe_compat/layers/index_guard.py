"""Checking the labels and indices that travel in float blobs. On a GPU a wrong one would end in a device assert."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import can_inspect


def checked_indices(blob: Tensor, count: int, what: str, ignored: int | None = None) -> Tensor:
    """`blob` cut to whole numbers, each below `count` or `ignored`. Caffe would read past the end of its memory."""
    indices = blob.detach().long()
    if can_inspect(indices):
        wrong = indices[((indices < 0) | (indices >= count)) & (True if ignored is None else indices != ignored)]
        if len(wrong):
            hint = "; to skip such pixels, set ignore_label" if what == "label" and ignored is None else ""
            raise CaffeCompatError(f"the {what} {int(wrong[0])} is outside 0 to {count - 1}{hint}")
    return indices


class DeferredChecks:
    """Notes wrong indices on the device, so that a pass never waits for it and a CUDA graph can hold the check."""

    def __init__(self) -> None:
        # By the arguments of `checked_indices`: the first wrong indices below and above the range, or zeros.
        self._wrong: dict[tuple[int, str, int | None], Tensor] = {}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        token = _deferred.set(self)
        try:
            yield
        finally:
            _deferred.reset(token)

    def note(self, wrong: Tensor, count: int, what: str, ignored: int | None) -> None:
        if (count, what, ignored) not in self._wrong:
            self._wrong[count, what, ignored] = torch.zeros_like(wrong)
        earlier = self._wrong[count, what, ignored]
        earlier.copy_(torch.where(earlier != 0, earlier, wrong))

    def check(self) -> None:
        """Raise what a CPU would have raised since the last call. This waits for the device."""
        for arguments, wrong in self._wrong.items():
            found = wrong.to("cpu", copy=True)
            wrong.zero_()
            checked_indices(found, *arguments)


_deferred: ContextVar[DeferredChecks | None] = ContextVar("deferred_checks", default=None)


def guarded_indices(blob: Tensor, count: int, what: str, ignored: int | None = None) -> Tensor:
    """`checked_indices` on any device. While checks are deferred, a wrong index on a GPU is noted and replaced by 0."""
    if not _is_on_gpu(blob):
        return checked_indices(blob, count, what, ignored)
    indices = blob.detach().long()
    outside = (indices < 0) | (indices >= count)
    strays = indices * (outside if ignored is None else outside & (indices != ignored))
    extremes = torch.stack(strays.aminmax())
    if deferred := _deferred.get():
        deferred.note(extremes, count, what, ignored)
        return indices - strays
    if not (blob.is_cuda and torch.cuda.is_current_stream_capturing()):
        checked_indices(extremes.cpu(), count, what, ignored)
    return indices


def _is_on_gpu(blob: Tensor) -> bool:
    return blob.is_cuda and not torch.compiler.is_compiling()
