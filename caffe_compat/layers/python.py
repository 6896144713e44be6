"""Caffe's `Python` layer: a user's class that works on NumPy arrays and brings its own backward pass."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError, suggest
from caffe_compat.layers.base import Layer
from caffe_compat.layers.host_blob import Blob, BlobVec
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.weight_blob import WeightVec, syncing
from caffe_compat.schema.messages import Message
from caffe_compat.schema.shapes import Shape
from caffe_compat.threads import ProcessLock

# The modules that were loaded as plugins, by their files' names.
PLUGIN_MODULES: dict[str, ModuleType] = {}
# Set by pycaffe, whose users expect it to import what a prototxt names.
IN_PYCAFFE: ContextVar[bool] = ContextVar("in_pycaffe", default=False)


class UserLayerError(CaffeCompatError):
    """An exception in a Python layer's own code, which is its `__cause__`."""


class UserLayer:
    """`caffe.Layer`. `param_str` and `phase` are set before `setup`, which may add weights with `blobs.add_blob`."""

    type = "Python"
    param_str: str
    param_str_: str  # its name in the Faster R-CNN fork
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


@built_in("Python")
class Python(Layer):
    """Runs a subclass of `caffe.Layer`. It needs `--plugin`, and does not export."""

    bottoms = tops = (0, None)
    traceable = False

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.python_param
        self._lock = ProcessLock()  # the user's object holds one pass at a time
        self.register_buffer("_device_marker", torch.empty(0), persistent=False)
        self.user = self._calling(_find_class(settings), self.spec)
        self.user.param_str = self.user.param_str_ = settings.param_str
        self.user.phase, self.user.blobs = self.spec.phase, BlobVec()
        self.bottom = BlobVec(map(Blob, bottoms))
        # A layer that works in place has the same blob on both sides.
        named = dict(zip(self.spec.bottom, self.bottom, strict=True))
        self.top = BlobVec(named.get(name, Blob()) for name in self.spec.top)
        self._calling(self.user.setup, self.bottom, self.top)
        self._calling(self.user.reshape, self.bottom, self.top)
        self._just_reshaped = True
        self._adopt_weights(self.user.blobs)

    def _adopt_weights(self, declared: BlobVec) -> None:
        """The parameters take over the blobs' memory, since the user's object may keep those blobs or their arrays."""
        for index, blob in enumerate(declared):
            self.add_blob(blob.shape, torch.tensor(blob.data))
            self.blobs[index].data = torch.from_numpy(blob.data)
        self.user.blobs = self.host_blobs = WeightVec(self)
        for weights, blob in zip(self.host_blobs, declared, strict=True):
            weights.gradients = blob.gradients
            weights.data = blob.data  # ties the array to the parameter before that can move to a GPU

    def numpy_layer(self) -> Python:
        return self

    def makes_data(self) -> bool:
        return not self.spec.bottom

    def is_repeatable(self) -> bool:
        return False

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        with self._lock, syncing(self.host_blobs.weights):
            if not self._just_reshaped:  # Caffe calls it once in setting up, and data layers may count on that
                for blob, shape in zip(self.bottom, bottoms, strict=True):
                    blob.reshape(*shape)
                self._calling(self.user.reshape, self.bottom, self.top)
            self._just_reshaped = False
            return [blob.shape for blob in self.top]

    def forward(self, *bottoms: Tensor) -> tuple[Tensor, ...]:
        tops: tuple[Tensor, ...] = _UserPass.apply(self, *bottoms, *self.blobs)  # type: ignore[no-untyped-call, unused-ignore]
        return tops

    def run_forward(self, bottoms: Sequence[Tensor]) -> tuple[Tensor, ...]:
        with self._holding(self.bottom, bottoms) as device:
            self._calling(self.user.reshape, self.bottom, self.top)
            self._calling(self.user.forward, self.bottom, self.top)
            return tuple(torch.tensor(blob.data, device=device) for blob in self.top)

    def run_backward(self, saved: Sequence[Tensor], gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
        """The `wanted` bottoms' gradients, given the pass's bottoms and tops. The weights' go to their `diff`."""
        with self._holding([*self.bottom, *self.top], saved) as device:
            for blob in self.bottom:
                blob.diff.fill(0)
            for blob, gradient in zip(self.top, gradients, strict=True):
                blob.gradients.write(gradient)
            self._calling(self.user.backward, self.top, list(wanted), self.bottom)
            pairs = zip(self.bottom, wanted, strict=True)
            return [torch.tensor(blob.diff, device=device) if on else None for blob, on in pairs]

    def run_autograd(self, saved: Sequence[Tensor], gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
        """As `run_backward`, but `wanted` and the result go on with the weights."""
        with self._lock:
            for blob in self.host_blobs:
                blob.diff.fill(0)
            found = self.run_backward(saved, gradients, wanted[: len(self.bottom)])
            weights = zip(self.host_blobs.weights, wanted[len(found) :], strict=True)
            return found + [torch.tensor(blob.diff, device=blob.tensor.device) if on else None for blob, on in weights]

    @contextmanager
    def _holding(self, blobs: Sequence[Blob], values: Sequence[Tensor]) -> Iterator[torch.device]:
        """Meanwhile the user's object sees these values and the current weights. Gives the device for its results."""
        with self._lock, syncing(self.host_blobs.weights):
            for blob, tensor in zip(blobs, values, strict=True):
                blob.assign(tensor)
            yield self.get_buffer("_device_marker").device

    def _calling(self, method: Any, *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise UserLayerError(f"{frame.filename}: line {frame.lineno}: {type(error).__name__}: {error}") from error


class _UserPass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: Python, *inputs: Tensor) -> tuple[Tensor, ...]:
        tops = layer.run_forward(inputs[: len(layer.bottom)])
        context.layer = layer
        context.save_for_backward(*inputs[: len(layer.bottom)], *tops)
        return tops

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Any, ...]:
        return None, *context.layer.run_autograd(context.saved_tensors, gradients, context.needs_input_grad[1:])


def _loaded_module(name: str) -> ModuleType | None:
    return PLUGIN_MODULES.get(name.rpartition(".")[2]) or sys.modules.get(name)


def missing_plugin(settings: Message) -> str:
    """What to tell the user if the module that a `python_param` names may not be imported; otherwise empty."""
    name = settings.module
    if not name or IN_PYCAFFE.get() or _loaded_module(name):
        return ""
    return (
        f"this layer is Python code, and a prototxt alone never runs any. If you trust the module {name!r}, "
        f"pass --plugin {name.replace('.', '/')}.py"
    )


def _find_class(settings: Message) -> type[UserLayer]:
    name = settings.module
    if not name or not settings.layer:
        raise CaffeCompatError("python_param needs `module` and `layer`")
    if problem := missing_plugin(settings):
        raise CaffeCompatError(problem)
    module = _loaded_module(name) or import_module(name)
    # By `vars`, because a module's own `__getattr__` could import more.
    layers = {key: it for key, it in vars(module).items() if isinstance(it, type) and issubclass(it, UserLayer)}
    if settings.layer not in layers:
        hint = suggest(settings.layer, layers)
        raise CaffeCompatError(f"the module {name!r} has no subclass of caffe.Layer called {settings.layer!r}.{hint}")
    return layers[settings.layer]
