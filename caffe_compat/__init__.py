"""Run, edit, train and export Caffe networks on PyTorch, and find object and motion boundaries."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from caffe_compat.errors import CaffeCompatError
from caffe_compat.opencv import require_opencv

if TYPE_CHECKING:
    from caffe_compat import dnn
    from caffe_compat.inference.detector import Detector
    from caffe_compat.inference.predictor import Predictor
    from caffe_compat.inference.segmenter import Segmenter
    from caffe_compat.layers import Layer, register_layer
    from caffe_compat.loading import load
    from caffe_compat.net import Net

__all__ = ["CaffeCompatError", "Detector", "Layer", "Net", "Predictor", "Segmenter", "dnn", "load", "register_layer"]

# Imported on first use, because torch takes seconds to start and many commands never need it.
_HOMES = {
    "Detector": "inference.detector",
    "Layer": "layers",
    "Net": "net",
    "Predictor": "inference.predictor",
    "Segmenter": "inference.segmenter",
    "load": "loading",
    "register_layer": "layers",
}


def __getattr__(name: str) -> Any:
    if name == "dnn":
        return import_module(f"{__name__}.dnn")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_opencv()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
