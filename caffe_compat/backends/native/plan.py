"""All that a graph does at one size, worked out once: each kernel with its arguments, and the steps left to NumPy.

Python takes longer to start a kernel than a small layer takes to run, so a run of kernels is started as one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from caffe_compat.backends.native.compiling import Kernel, Target
from caffe_compat.backends.native.memory import Arena, Floats, address
from caffe_compat.backends.native.simd import Picture, field_kinds
from caffe_compat.backends.native.thread_pool import Launches, ThreadPool, launch_entry


class Launch(NamedTuple):
    kernel: Kernel
    tasks: int
    job: Any


class Plan:
    """Kernels and steps on the host see a blob as it is when their turn comes. Pictures are (H, W, C)."""

    def __init__(self, target: Target, threads: int, arena: Arena) -> None:
        self.target, self.threads, self.arena = target, threads, arena
        self.steps: list[Launches | Callable[[], object]] = []
        # For each input that was laid out with a margin of zeros, by its `place_of`: the whole.
        self.margins: dict[object, Floats] = {}
        self._kept: list[Any] = []

    def launch(self, kernel: Kernel, tasks: int, job: Any) -> None:
        if not self.steps or not isinstance(self.steps[-1], Launches):
            self.steps.append(Launches())
        self.steps[-1].add(kernel, tasks, self._arguments(job))  # type: ignore[union-attr]

    def encoded(self, launch: Launch) -> NDArray[np.int64]:
        """A launch for another kernel to start."""
        return np.array(launch_entry(launch.kernel, launch.tasks, self._arguments(launch.job)), np.int64)

    def _arguments(self, job: Any) -> list[int]:
        arguments: list[int] = []
        for kind, each in zip(field_kinds(job.__class__), job, strict=True):
            if not isinstance(each, np.ndarray):
                arguments.append(each)
                continue
            arguments.append(address(each))
            if kind is Picture:
                arguments += (*each.shape, each.strides[0] // 4, each.strides[1] // 4)
            if not self.arena.holds(each):
                self._kept.append(each)
        return arguments

    def on_host(self, function: Callable[..., object], *blobs: Floats) -> None:
        self.steps.append(partial(function, *map(self.arena.detached, blobs)))

    def channels_last(self, x: Floats) -> Floats:
        """A picture, or a batch of them, whose channels lie side by side. It may be itself."""
        if x.strides[-1] == 4 or x.shape[-1] == 1:
            return x
        self.on_host(copy_picture, copy := self.arena.empty(*x.shape), x)
        return copy


class SingleLaunch(ABC):
    """A convolution in one launch a picture. Its job starts with the pictures `source`, `addend` and `result`."""

    @abstractmethod
    def prepared(self, plan: Plan, result: Floats, x: Floats, addend: Floats | None = None) -> Launch:
        """Adds only the copies that the launch needs."""

    def __call__(self, plan: Plan, *batches: Floats) -> None:
        for pictures in zip(*batches, strict=True):
            plan.launch(*self.prepared(plan, *pictures))


def place_of(x: Floats) -> object:
    return address(x), x.shape, x.strides


def copy_picture(target: Floats, source: Any) -> None:
    if source.shape[-1] <= 4 and target.strides[-1] == 4:  # NumPy is slow at an innermost axis this short
        for channel in range(source.shape[-1]):
            target[..., channel] = source[..., channel]
    else:
        target[...] = source


def run_plans(plans: Sequence[Plan], pool: ThreadPool) -> None:
    """One plan on all threads, or several with the same steps on a thread each."""
    for steps in zip(*(plan.steps for plan in plans), strict=True):
        if launches := [each for each in steps if isinstance(each, Launches)]:
            pool.run(launches)
        else:
            for step in steps:
                step()
