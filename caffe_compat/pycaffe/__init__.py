"""pycaffe's interface: `import caffe_compat.pycaffe as caffe`.

`Net` has `blobs`, `params`, `layers`, `layer_dict`, `inputs`, `outputs`, `top_names`, `bottom_names`,
`blob_loss_weights`, `reshape`, `forward` and `backward` with `start` and `end`, `forward_all`, `forward_backward_all`,
`set_input_arrays`, `clear_param_diffs`, `copy_from`, `share_with`, `save`, `save_hdf5` and `load_hdf5`. It also takes
`dialect=`, and its `module` is the torch module.

`get_solver`, `SGDSolver` and the other five have `net`, `test_nets`, `iter`, `param`, `step`, `solve`, `snapshot`,
`restore`, `share_weights`, `apply_update` and `lr`.

`io` has `Transformer`, `load_image`, `resize_image`, `oversample`, and the BlobProto and Datum functions. `load_image`
turns a picture as its EXIF tag says, and gives 8-bit precision. `resize_image` matches scikit-image without the
anti-aliasing that it switched on in 0.15.

There are also `NetSpec`, `layers`, `params`, `to_proto`, `coord_map`, `proto.caffe_pb2`, `Layer`, `Classifier`,
`draw.draw_net_to_file`, `Timer`, the mode, device, seed and log calls, and the classes in `caffe._caffe` and
`caffe.pycaffe`.

Caffe's habits hold. An array from `.data` stays a live view, weights' gradients add up until they are cleared, a
constant DummyData top keeps what you write to it, `backward` needs a loss or `force_backward: true`, and `SGDSolver`
ignores the file's `type`. The last two warn.

On a CPU, a script that only fills the inputs and reads the outputs of a large trained network runs on the engine of
`detect`. Once it looks at an inner blob, at weights or at `module`, the layers run one by one, with the same results.
Either way a pass uses the weights in memory, whatever has happened to the files since.
"""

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
