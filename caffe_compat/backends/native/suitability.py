"""Whether this machine can run the kernels."""

import platform
import sys

from llvmlite import binding

from caffe_compat.backends.devices import processor_features


def machine_obstacle() -> str | None:
    """Why no graph can run here, if none can."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not {"avx2", "fma"} <= processor_features():
        return "it needs Linux on an x86-64 processor with AVX2"
    try:
        binding.check_jit_execution()
    except OSError:
        return "this system does not let programs run code that they compile"
    return None
