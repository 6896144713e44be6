"""Any torch module as a layer: its keyword arguments come from the prototxt, and its parameters are the blobs."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.layers.base import Layer
from caffe_compat.schema.shapes import Shape

_SEQUENCE_HINT = re.compile(r"(<class ')?(\w+\.)*(list|tuple|sequence|iterable)\b", re.IGNORECASE)

# A user's annotations may name what is imported only for type checkers.
_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)


class ModuleLayer(Layer):
    """The blobs are the module's parameters in the order of `parameters()`, then the float buffers that it saves."""

    bottoms = (0, None)
    tops = (1, None)
    module_class: ClassVar[type[nn.Module]]

    def setup(self, *bottoms: Shape) -> None:
        try:
            self.module = self.module_class(**self._arguments(bottoms))
            _check_call(self.module.forward, len(bottoms))
        except (TypeError, ValueError, AssertionError) as error:
            raise CaffeCompatError(f"{self.module_class.__name__}: {error}") from error
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            with torch.no_grad():
                self.module.eval()(*map(torch.zeros, bottoms))
        self.module.train(self.training)
        saved = self.module.state_dict().keys()
        buffers = {
            name: held for name, held in self.module.named_buffers() if name in saved and held.is_floating_point()
        }
        self.names: list[str] = []
        for name, held in (dict(self.module.named_parameters()) | buffers).items():
            self.add_blob(held.shape, held.detach().float(), learned=held.requires_grad)
            self.names.append(name)
            self._hand_over(len(self.names) - 1, held)

    def _arguments(self, bottoms: tuple[Shape, ...]) -> dict[str, Any]:
        given = self.settings()
        defined = self.module_class.__init__ is not nn.Module.__init__
        taken = dict(_signature(self.module_class).parameters) if defined else {}
        open_ended = any(each.kind is each.VAR_KEYWORD for each in taken.values())
        for name, value in given.items():
            if name not in taken and not open_ended:
                hint = suggest(name, taken) or f" It takes {listing(taken) or 'none'}."
                raise CaffeCompatError(f"{self.module_class.__name__} has no setting {name!r}.{hint}")
            if name in taken and _is_sequence(taken[name]) and not isinstance(value, list):
                given[name] = [value]  # a prototxt cannot tell a list of one from a value
        return given | ({"bottom_shapes": list(bottoms)} if "bottom_shapes" in taken else {})

    def _hand_over(self, index: int, held: Tensor) -> None:
        """Put the blob wherever the module has `held`. As a parameter, a buffer stays one tensor across devices."""
        for owner in self.module.modules():
            own = (owner.named_parameters, owner.named_buffers)
            for name in [name for each in own for name, t in each(recurse=False, remove_duplicate=False) if t is held]:
                delattr(owner, name)
                setattr(owner, name, self.blobs[index])

    def share_blob(self, index: int, blob: nn.Parameter) -> None:
        held = self.blobs[index]
        if blob.shape != held.shape:
            raise CaffeCompatError("a torch module can share only a param of the same shape")
        super().share_blob(index, blob)
        self._hand_over(index, held)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        try:
            return super().top_shapes(*bottoms)
        except Exception:  # it reads values, or holds a tensor that it has not registered
            try:
                return self.shapes_by_running("cpu", bottoms)
            except (TypeError, AttributeError, AssertionError, KeyError, NameError) as error:
                raise CaffeCompatError(f"{self.module_class.__name__}: {type(error).__name__}: {error}") from error

    def forward(self, *bottoms: Tensor) -> Any:
        plain = [x.contiguous() for x in bottoms]  # `view` fails on channels-last blobs
        # An activation made with inplace=True would change a blob that other layers still read.
        return self.module(*(x.clone() if getattr(self.module, "inplace", False) else x for x in plain))


def as_layer(module_class: type[nn.Module]) -> type[Layer]:
    """The module's class may set `default_loss_weight`, as a Layer's does."""
    members = {
        "__module__": module_class.__module__,
        "__qualname__": module_class.__qualname__,
        "module_class": module_class,
        "default_loss_weight": getattr(module_class, "default_loss_weight", 0.0),
    }
    return type(module_class.__name__, (ModuleLayer,), members)


def _is_sequence(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, list | tuple) or bool(_SEQUENCE_HINT.match(str(parameter.annotation)))


def _check_call(forward: Callable[..., Any], bottoms: int) -> None:
    try:
        _signature(forward).bind(*range(bottoms))
    except TypeError as error:
        raise TypeError(f"forward cannot take {bottoms} bottom(s): {error}") from None
