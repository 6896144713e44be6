"""Layer classes by type name, so that adding a layer leaves the network builder untouched."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from torch import nn

from caffe_compat.errors import CaffeCompatError, suggest
from caffe_compat.layers.base import Count, Layer
from caffe_compat.layers.modules import as_layer
from caffe_compat.schema.messages import Message, describe, pb

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])
LayerClass = TypeVar("LayerClass", bound=type[Layer])

LAYER_TYPES: dict[str, type[Layer]] = {}
_MOST_LISTED = 20


def register_layer(*type_names: str, replace: bool = False) -> Callable[[ModuleClass], ModuleClass]:
    """A class decorator that makes a `Layer`, or any torch module, available to prototxts under these `type` names.

    Taking over another class's name needs `replace`. Defining the same class again, as in a notebook, does not.
    """
    if not type_names or not all(isinstance(name, str) for name in type_names):
        raise CaffeCompatError('register_layer needs the type name, as in @register_layer("MyLayer")')

    def register(module_class: ModuleClass) -> ModuleClass:
        if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
            raise CaffeCompatError(f"the layer type {type_names[0]!r} must be a subclass of torch.nn.Module")
        for name in type_names:
            if not replace and _home(LAYER_TYPES.get(name, module_class)) != _home(module_class):
                raise CaffeCompatError(f"the layer type {name!r} is already registered; to override, pass replace=True")
            LAYER_TYPES[name] = module_class if issubclass(module_class, Layer) else as_layer(module_class)
            LAYER_TYPES[name].built_in, LAYER_TYPES[name].custom_settings = False, True
        return module_class

    return register


def built_in(*type_names: str) -> Callable[[LayerClass], LayerClass]:
    """As `register_layer`, for this package's own layers."""

    def register(layer_class: LayerClass) -> LayerClass:
        layer_class.built_in = True
        LAYER_TYPES.update(dict.fromkeys(type_names, layer_class))
        return layer_class

    return register


def _home(module_class: type[nn.Module]) -> str:
    return f"{module_class.__module__}.{module_class.__qualname__}"


def require_known_types(specs: Iterable[Message]) -> None:
    """List every unsupported type at once, each at its first use."""
    unknown: dict[str, Message] = {}
    for spec in specs:
        if spec.type not in LAYER_TYPES:
            unknown.setdefault(spec.type, spec)
    if unknown:
        listed = list(unknown.items())[:_MOST_LISTED]
        found = " ".join(f"{describe(spec)}.{suggest(name, LAYER_TYPES)}" for name, spec in listed)
        more = f" And {len(unknown) - len(listed)} more." if len(unknown) > len(listed) else ""
        raise CaffeCompatError(
            f"unsupported layer types: {found}{more} To add one, put @caffe_compat.register_layer({listed[0][0]!r}) "
            "on a torch module in FILE.py and pass --plugin FILE.py"
        )


def create_layer(spec: Message) -> Layer:
    layer_class = LAYER_TYPES[spec.type]
    if layer_class.default_loss_weight and not spec.top:
        spec.top.append(spec.name)  # Caffe lets a loss leave its top unnamed
    _require_count(len(spec.bottom), layer_class.bottoms, "bottom")
    _require_count(len(spec.top), layer_class.tops, "top")
    fields = spec.DESCRIPTOR.fields_by_name
    unknown = [block.name for block in spec.custom_block if block.name not in fields]
    if unknown and not layer_class.custom_settings:
        raise CaffeCompatError(f"no field {unknown[0]!r}.{suggest(unknown[0], fields)}")
    return layer_class(spec).train(spec.phase == pb.TRAIN)


def _require_count(count: int, allowed: Count, what: str) -> None:
    least, most = allowed
    if count < least or (most is not None and count > most):
        wanted = f"at least {least}" if most is None else f"{least}" if least == most else f"{least} to {most}"
        raise CaffeCompatError(f"needs {wanted} {what}(s), not {count}")
