"""Checking indices on a GPU, where one that is out of range would end in a device-side assert."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from caffe_compat.layers.indices import checked_indices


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
