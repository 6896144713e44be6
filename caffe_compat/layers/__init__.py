"""The layers, one family a file. Every file here is imported, which registers its types."""

import pkgutil
from importlib import import_module

from caffe_compat.layers.base import Layer
from caffe_compat.layers.registry import register_layer

__all__ = ["Layer", "register_layer"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
