"""Run, edit, train and export Caffe networks on PyTorch, and find object and motion boundaries."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from caffe_compat.errors import CaffeCompatError
from caffe_compat.opencv import require_opencv

if TYPE_CHECKING:
    from caffe_compat import dnn, evaluation, pycaffe
    from caffe_compat.converters.onnx.export import export_onnx
    from caffe_compat.data.layouts import read_scenes
    from caffe_compat.finetuning.report import FinetuneResult
    from caffe_compat.finetuning.run import finetune
    from caffe_compat.inference.detector import Detector
    from caffe_compat.inference.engine import open_engine
    from caffe_compat.inference.frame_model import FrameModel
    from caffe_compat.inference.lines.drawing import Drawing
    from caffe_compat.inference.predictor import Predictor
    from caffe_compat.inference.preprocessing import Preprocessing
    from caffe_compat.inference.scoring import score_model, score_models
    from caffe_compat.inference.segmenter import Segmenter
    from caffe_compat.layers import Layer, register_layer
    from caffe_compat.loading import load
    from caffe_compat.models import ModelSource
    from caffe_compat.net import Net
    from caffe_compat.training.run import train
    from caffe_compat.training.settings import read_settings
    from caffe_compat.training.solver import Solver

__all__ = [
    "CaffeCompatError",
    "Detector",
    "Drawing",
    "FinetuneResult",
    "FrameModel",
    "Layer",
    "ModelSource",
    "Net",
    "Predictor",
    "Preprocessing",
    "Segmenter",
    "Solver",
    "dnn",
    "evaluation",
    "export_onnx",
    "finetune",
    "load",
    "open_engine",
    "pycaffe",
    "read_scenes",
    "read_settings",
    "register_layer",
    "score_model",
    "score_models",
    "train",
]

# Imported on first use, because torch takes seconds to start and many commands never need it.
_MODULES = ("dnn", "evaluation", "pycaffe")
_HOMES = {
    "Detector": "inference.detector",
    "Drawing": "inference.lines.drawing",
    "FinetuneResult": "finetuning.report",
    "FrameModel": "inference.frame_model",
    "Layer": "layers",
    "ModelSource": "models",
    "Net": "net",
    "Predictor": "inference.predictor",
    "Preprocessing": "inference.preprocessing",
    "Segmenter": "inference.segmenter",
    "Solver": "training.solver",
    "export_onnx": "converters.onnx.export",
    "finetune": "finetuning.run",
    "load": "loading",
    "open_engine": "inference.engine",
    "read_scenes": "data.layouts",
    "read_settings": "training.settings",
    "register_layer": "layers",
    "score_model": "inference.scoring",
    "score_models": "inference.scoring",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_opencv()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
