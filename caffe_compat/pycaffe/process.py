"""Caffe's settings for the whole process. They reach only the nets and solvers of this interface."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from caffe_compat.backends.devices import torch_device
from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.registry import LAYER_TYPES
from caffe_compat.training.timing import synchronized_time

logger = logging.getLogger(__name__)


@dataclass
class _Settings:
    on_gpu: bool = False
    device_id: int = 0
    seed: int = 0
    # From `caffe-compat run`, for scripts that stay as they are.
    dialect: str | None = None
    forced_device: torch.device | None = None


settings = _Settings()


def current_device() -> torch.device:
    return settings.forced_device or (
        torch.device("cuda", settings.device_id) if settings.on_gpu else torch.device("cpu")
    )


@contextmanager
def overridden(device: str | None, dialect: str | None) -> Iterator[None]:
    """Meanwhile nets use this device and dialect. Whatever else is set meanwhile ends with the block."""
    before = dict(vars(settings))
    settings.forced_device, settings.dialect = (
        None if device is None else torch.device(torch_device(device)),
        dialect,
    )
    try:
        yield
    finally:
        vars(settings).update(before)


def set_mode_cpu() -> None:
    settings.on_gpu = False


def set_mode_gpu() -> None:
    _require_gpu(settings.device_id)
    settings.on_gpu = True


def set_device(device_id: int) -> None:
    if settings.on_gpu:
        _require_gpu(device_id)
    settings.device_id = device_id


def _require_gpu(device_id: int) -> None:
    if settings.forced_device is None and not 0 <= device_id < torch.cuda.device_count():
        raise CaffeCompatError(
            f"the script asks for GPU {device_id}, but PyTorch sees {torch.cuda.device_count()} CUDA device(s). "
            "Call set_mode_cpu(), or use `caffe-compat run --device cpu`"
        )


def set_random_seed(seed: int) -> None:
    settings.seed = seed
    torch.manual_seed(seed)


def layer_type_list() -> list[str]:
    return sorted(LAYER_TYPES)


def init_log(level: int = 0, stderr: bool = True) -> None:
    """`level` is glog's: 0 for information, 1 for warnings, 2 for errors."""
    package = logging.getLogger("caffe_compat")
    package.setLevel(logging.INFO + 10 * level)
    if stderr and not package.hasHandlers():
        package.addHandler(logging.StreamHandler())


def log(message: str) -> None:
    logger.info("%s", message)


def has_nccl() -> bool:
    return False


def solver_count() -> int:
    return 1


def solver_rank() -> int:
    return 0


class Timer:
    def __init__(self) -> None:
        self._started = self._stopped = 0.0

    def start(self) -> None:
        self._started, self._stopped = synchronized_time(current_device()), 0.0

    def stop(self) -> None:
        self._stopped = synchronized_time(current_device())

    @property
    def ms(self) -> float:
        return ((self._stopped or synchronized_time(current_device())) - self._started) * 1000 if self._started else 0.0
