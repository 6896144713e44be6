"""Layer classes by type name, so that adding a layer leaves the network builder untouched."""

from collections.abc import Callable

from torch import nn

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Count, Layer
from caffe_compat.layers.modules import as_layer
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.spellings import BVLC_TYPES, USERS_TYPES

LAYER_TYPES: dict[str, type[Layer]] = {}


def register_layer[ModuleClass: type[nn.Module]](
    *type_names: str, replace: bool = False
) -> Callable[[ModuleClass], ModuleClass]:
    """A class decorator that makes a `Layer`, or any torch module, available to prototxts.

    Args:
        type_names: The `type` or types that prototxts call it by.
        replace: Take over a BVLC type or another class of yours. A fork's type does not need this, nor does defining
            the same class again, as in a notebook.

    Raises:
        CaffeCompatError: The class is no torch module, or the name is taken.
    """
    if not type_names or not all(isinstance(name, str) for name in type_names):
        raise CaffeCompatError('register_layer needs the type name, as in @register_layer("MyLayer")')

    def register(module_class: ModuleClass) -> ModuleClass:
        if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
            raise CaffeCompatError(f"the layer type {type_names[0]!r} must be a subclass of torch.nn.Module")
        for name in type_names:
            taken = name in LAYER_TYPES and (name in BVLC_TYPES or not LAYER_TYPES[name].built_in)
            if taken and not replace and _home(LAYER_TYPES[name]) != _home(module_class):
                raise CaffeCompatError(f"the layer type {name!r} is already registered; to override, pass replace=True")
            LAYER_TYPES[name] = module_class if issubclass(module_class, Layer) else as_layer(module_class)
            LAYER_TYPES[name].built_in, LAYER_TYPES[name].custom_settings = False, True
            USERS_TYPES.add(name)
        return module_class

    return register


def built_in[LayerClass: type[Layer]](*type_names: str) -> Callable[[LayerClass], LayerClass]:
    """As `register_layer`, for this package's own layers."""

    def register(layer_class: LayerClass) -> LayerClass:
        layer_class.built_in = True
        LAYER_TYPES.update(dict.fromkeys(type_names, layer_class))
        return layer_class

    return register


def _home(module_class: type[nn.Module]) -> str:
    return f"{module_class.__module__}.{module_class.__qualname__}"


def create_layer(spec: Message, stand_in: type[Layer] | None = None) -> Layer:
    layer_class = stand_in or LAYER_TYPES[spec.type]
    if layer_class.default_loss_weight and not spec.top:
        spec.top.append(spec.name)  # Caffe lets a loss leave its top unnamed
    _require_count(len(spec.bottom), layer_class.bottoms, "bottom")
    _require_count(len(spec.top), layer_class.tops, "top")
    return layer_class(spec).train(spec.phase == pb.TRAIN)


def _require_count(count: int, allowed: Count, what: str) -> None:
    least, most = allowed
    if count < least or (most is not None and count > most):
        wanted = f"at least {least}" if most is None else f"{least}" if least == most else f"{least} to {most}"
        raise CaffeCompatError(f"needs {wanted} {what}(s), not {count}")
