"""pycaffe's interface: `import caffe_compat.pycaffe as caffe`."""

from importlib import import_module
from typing import Any

from caffe_compat.pycaffe import proto
from caffe_compat.pycaffe.net_spec import NetSpec, layers, params, to_proto

__version__ = "1.0.0"  # of the interface, which scripts test for

TRAIN, TEST = 0, 1

# Imported on first use, so that writing a network with NetSpec does not start torch.
_NAMES = {
    "classifier": ("Classifier",),
    "net": ("Layer", "Net"),
    "process": (
        *("Timer", "has_nccl", "init_log", "layer_type_list", "log"),
        *("set_device", "set_mode_cpu", "set_mode_gpu", "set_random_seed", "solver_count", "solver_rank"),
    ),
    "solvers": (
        *("AdaDeltaSolver", "AdaGradSolver", "AdamSolver", "NesterovSolver", "RMSPropSolver", "SGDSolver"),
        "get_solver",
    ),
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}

__all__ = ["TEST", "TRAIN", "NetSpec", "io", "layers", "params", "proto", "to_proto", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in ("_caffe", "coord_map", "draw", "io", "pycaffe"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
