"""Layer classes by type name, so that adding a layer leaves the network builder untouched."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from caffe_compat.errors import CaffeCompatError, suggest
from caffe_compat.layers.base import Count, Layer
from caffe_compat.schema.messages import Message, describe, pb

LayerClass = TypeVar("LayerClass", bound=type[Layer])

LAYER_TYPES: dict[str, type[Layer]] = {}


def register_layer(*type_names: str) -> Callable[[LayerClass], LayerClass]:
    """A class decorator that makes a layer available to prototxts under one or more `type` names."""

    def register(layer_class: LayerClass) -> LayerClass:
        for name in type_names:
            if name in LAYER_TYPES:
                raise CaffeCompatError(f"the layer type {name!r} is already registered")
            LAYER_TYPES[name] = layer_class
        return layer_class

    return register


def require_known_types(specs: Iterable[Message]) -> None:
    """List every unsupported type at once, each at its first use."""
    unknown: dict[str, Message] = {}
    for spec in specs:
        if spec.type not in LAYER_TYPES:
            unknown.setdefault(spec.type, spec)
    if unknown:
        found = " ".join(f"{describe(spec)}.{suggest(name, LAYER_TYPES)}" for name, spec in unknown.items())
        raise CaffeCompatError(
            f"unsupported layer types: {found} To add one, put @caffe_compat.register_layer({next(iter(unknown))!r}) "
            "on a torch module in FILE.py and pass --plugin FILE.py"
        )


def create_layer(spec: Message) -> Layer:
    layer_class = LAYER_TYPES[spec.type]
    if layer_class.default_loss_weight and not spec.top:
        spec.top.append(spec.name)  # Caffe lets a loss leave its top unnamed
    _require_count(len(spec.bottom), layer_class.bottoms, "bottom")
    _require_count(len(spec.top), layer_class.tops, "top")
    for block in spec.custom_block:
        raise CaffeCompatError(f"no field {block.name!r}.{suggest(block.name, spec.DESCRIPTOR.fields_by_name)}")
    return layer_class(spec).train(spec.phase == pb.TRAIN)


def _require_count(count: int, allowed: Count, what: str) -> None:
    least, most = allowed
    if count < least or (most is not None and count > most):
        wanted = f"at least {least}" if most is None else f"{least}" if least == most else f"{least} to {most}"
        raise CaffeCompatError(f"needs {wanted} {what}(s), not {count}")
