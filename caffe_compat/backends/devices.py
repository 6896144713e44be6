"""Which device and how many threads to use, found without importing torch unless it may have a GPU."""

import ctypes
import logging
import os
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from caffe_compat.errors import CaffeCompatError
from caffe_compat.threads import core_count

logger = logging.getLogger(__name__)

_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)")


def parse_device(asked: str | None) -> tuple[str | None, int | None]:
    """The kind, "cpu" or "cuda", and the GPU's number, as far as `--device` gives them."""
    if asked is None:
        return None, None
    match = re.fullmatch(r"(cpu)|(cuda)(?::(\d{1,4}))?", str(asked).strip().lower())
    if not match:
        raise CaffeCompatError(f"the device is cpu, cuda or cuda:N, not {str(asked)!r}")
    return match[1] or match[2], None if match[3] is None else int(match[3])


def local_rank() -> int:
    """Under torchrun, this process's number on its machine."""
    return _whole_number("LOCAL_RANK") or 0


def torch_device(asked: str | None) -> str:
    """ "cpu" or "cuda:N". By default a GPU if torch can use one. A GPU that was asked for must be usable."""
    kind, index = parse_device(asked)
    count = 0 if kind == "cpu" else _gpu_count()
    if kind == "cuda" and (index or 0) >= count:
        raise CaffeCompatError(f"there is no device {asked!r}: torch finds {count} CUDA GPU(s) here; use --device cpu")
    if not count:
        return "cpu"
    index = local_rank() % count if index is None else index
    if reason := _why_no_kernels(index):
        if kind == "cuda":
            raise CaffeCompatError(f"{reason}; install a build of torch that has, or use --device cpu")
        logger.warning("Using the CPU: %s", reason)
        return "cpu"
    return f"cuda:{index}"


def _why_no_kernels(index: int) -> str | None:
    """Machine code runs on later GPUs of its own generation, and PTX on every later one."""
    import torch

    built = [match.groups() for name in torch.cuda.get_arch_list() if (match := _ARCHITECTURE.match(name))]
    major, minor = torch.cuda.get_device_capability(index) if built else (0, 0)
    for form, *version in built:
        oldest = tuple(map(int, version))
        if oldest <= (major, minor) and (form == "compute" or oldest[0] == major):
            return None
    name = built and torch.cuda.get_device_name(index)
    return (
        f"torch {torch.__version__} has no kernels for the {name} (compute capability {major}.{minor})"
        if built
        else None
    )


def thread_count() -> int:
    """$CAFFE_COMPAT_THREADS, or else this process's share of the cores."""
    return _whole_number("CAFFE_COMPAT_THREADS") or max(core_count() // (_whole_number("LOCAL_WORLD_SIZE") or 1), 1)


def _gpu_count() -> int:
    spec = find_spec("torch")
    if spec is None or spec.origin is None or not _may_have_gpu(Path(spec.origin).with_name("lib")):
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _may_have_gpu(libraries: Path) -> bool:
    if any(libraries.glob("*torch_hip.*")):
        return True
    if libraries.is_dir() and not any(libraries.glob("*torch_cuda.*")):
        return False
    # PyPI's torch for Linux is built for CUDA, yet most machines that have it have no driver.
    return has_gpu_driver()


def has_gpu_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _whole_number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not re.fullmatch("[0-9]{1,4}", text):
        raise CaffeCompatError(f"${variable} must be a whole number, not {text!r}")
    return int(text) if text else None


@cache
def processor_features() -> frozenset[str]:
    """The instruction sets that this processor has, in LLVM's names."""
    from llvmlite import binding

    try:
        return frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
    except RuntimeError as error:  # LLVM cannot tell on every system
        logger.debug("The processor's features are unknown: %s", error)
        return frozenset()
