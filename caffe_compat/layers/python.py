"""Caffe's `Python` layer: a user's class that works on NumPy arrays and brings its own backward pass."""

import sys
import threading
import traceback
from collections.abc import Sequence
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError, suggest
from caffe_compat.layers.base import Layer, Shape
from caffe_compat.layers.host_blob import Blob, BlobVec
from caffe_compat.layers.registry import register_layer
from caffe_compat.schema.messages import Message

# The modules that were loaded as plugins, by their files' names.
PLUGIN_MODULES: dict[str, ModuleType] = {}
# Set by pycaffe, whose users expect it to import what a prototxt names and to let their own errors through.
IN_PYCAFFE: ContextVar[bool] = ContextVar("in_pycaffe", default=False)


class UserLayer:
    """`caffe.Layer`. `param_str` and `phase` are set before `setup`, which may add weights with `blobs.add_blob`."""

    type = "Python"
    param_str: str
    phase: int
    blobs: BlobVec

    def __init__(self, layer_param: Message = None) -> None:
        pass

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        pass

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        pass

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        raise NotImplementedError("it has no forward method")

    def backward(self, top: BlobVec, propagate_down: list[bool], bottom: BlobVec) -> None:
        raise NotImplementedError("it has no backward method")


@register_layer("Python")
class Python(Layer):
    bottoms = tops = (0, None)
    exportable = False

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.python_param
        self._in_pycaffe = IN_PYCAFFE.get()
        self._lock = threading.Lock()  # the user's object holds one pass at a time
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)
        self.user = self._calling(_find_class(settings), self.spec)
        self.user.param_str, self.user.phase, self.user.blobs = settings.param_str, self.spec.phase, BlobVec()
        self.bottom = BlobVec(map(Blob, bottoms))
        # A layer that works in place has the same blob on both sides.
        named = dict(zip(self.spec.bottom, self.bottom, strict=True))
        self.top = BlobVec(named.get(name, Blob()) for name in self.spec.top)
        self._calling(self.user.setup, self.bottom, self.top)
        for blob in self.user.blobs:
            self.add_blob(blob.shape, torch.tensor(blob.data))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        with self._lock:
            for blob, shape in zip(self.bottom, bottoms, strict=True):
                blob.reshape(*shape)
            self._calling(self.user.reshape, self.bottom, self.top)
            return [blob.shape for blob in self.top]

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, ...]:
        tops: tuple[Tensor, ...] = _UserPass.apply(self, *bottoms, *self.blobs)  # type: ignore[no-untyped-call]
        return tops

    def run_forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        device = self.get_buffer("_device_marker").device
        with self._lock:
            for blob, tensor in zip([*self.bottom, *self.user.blobs], inputs, strict=True):
                blob.assign(tensor)
            self._calling(self.user.reshape, self.bottom, self.top)
            self._calling(self.user.forward, self.bottom, self.top)
            for blob, weights in zip(self.user.blobs, self.blobs, strict=True):  # it may keep statistics there
                weights.data.copy_(torch.from_numpy(blob.data))
            return tuple(torch.tensor(blob.data, device=device) for blob in self.top)

    def run_backward(self, saved: Sequence[Tensor], gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
        """`saved` has the bottoms and the tops of the pass; `wanted` and the result are for bottoms and weights."""
        inputs = [*self.bottom, *self.user.blobs]
        with self._lock:
            for blob, tensor in zip([*self.bottom, *self.top], saved, strict=True):
                blob.assign(tensor)
            for blob in inputs:
                blob.diff.fill(0)
            for blob, gradient in zip(self.top, gradients, strict=True):
                blob.gradients.write(gradient)
            self._calling(self.user.backward, self.top, list(wanted[: len(self.bottom)]), self.bottom)
            device = self.get_buffer("_device_marker").device
            return [torch.tensor(b.diff, device=device) if w else None for b, w in zip(inputs, wanted, strict=True)]

    def _calling(self, method: Any, *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            if self._in_pycaffe:
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise CaffeCompatError(f"{frame.filename}: line {frame.lineno}: {type(error).__name__}: {error}") from error


class _UserPass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: Python, *inputs: Tensor) -> tuple[Tensor, ...]:
        tops = layer.run_forward(inputs)
        context.layer = layer
        context.save_for_backward(*inputs[: len(layer.bottom)], *tops)
        return tops

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, *context.layer.run_backward(context.saved_tensors, gradients, context.needs_input_grad[1:])


def _find_class(settings: Message) -> type[UserLayer]:
    name = settings.module
    if not name or not settings.layer:
        raise CaffeCompatError("python_param needs `module` and `layer`")
    module = PLUGIN_MODULES.get(name.rpartition(".")[2]) or sys.modules.get(name)
    if module is None and IN_PYCAFFE.get():
        module = import_module(name)
    if module is None:
        raise CaffeCompatError(
            f"this layer is Python code, and a prototxt alone never runs any. If you trust the module {name!r}, "
            f"pass --plugin {name.replace('.', '/')}.py"
        )
    # By `vars`, because a module's own `__getattr__` could import more.
    layers = {key: it for key, it in vars(module).items() if isinstance(it, type) and issubclass(it, UserLayer)}
    if settings.layer not in layers:
        hint = suggest(settings.layer, layers)
        raise CaffeCompatError(f"the module {name!r} has no subclass of caffe.Layer called {settings.layer!r}.{hint}")
    return layers[settings.layer]
