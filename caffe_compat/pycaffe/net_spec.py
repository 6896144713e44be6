"""Networks written in Python: `n.conv = layers.Convolution(n.data, kernel_size=3, num_output=8)`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffe_compat.errors import CaffeCompatError, located, suggest
from caffe_compat.schema.messages import Message, pb

# The settings block of each layer type: ConvolutionParameter makes "convolution_param" that of "Convolution".
_BLOCKS = {
    field.message_type.name.removesuffix("Parameter"): field.name
    for field in pb.LayerParameter.DESCRIPTOR.fields
    if field.name.endswith("_param")
} | {"Deconvolution": "convolution_param"}


def assign_proto(message: Message, name: str, value: Any) -> None:
    """Set a field from Python values: a dict is a block, and a repeated field takes a list or a single value."""
    fields = message.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise CaffeCompatError(f"{message.DESCRIPTOR.name} has no field {name!r}.{suggest(name, fields)}")
    field, target = fields[name], getattr(message, name)
    repeated = hasattr(target, "extend")
    for item in value if repeated and isinstance(value, list | tuple | range | np.ndarray) else [value]:
        if field.message_type and isinstance(item, Mapping):
            block = target.add() if repeated else target
            block.SetInParent()
            for key, setting in item.items():
                assign_proto(block, key, setting)
            continue
        plain = item.item() if isinstance(item, np.generic) else item
        if field.type == field.TYPE_BOOL and plain in (0, 1):
            plain = bool(plain)
        try:
            message.MergeFrom(type(message)(**{name: [plain] if repeated else plain}))
        except (TypeError, ValueError) as error:
            raise CaffeCompatError(f"{name} cannot be {item!r}: {error}") from None


def layer_message(
    name: str, kind: str, bottoms: Iterable[str], tops: Iterable[str], settings: Mapping[str, Any]
) -> Message:
    """A LayerParameter. Each setting goes to the type's own block if that has such a field, else to the layer."""
    layer = pb.LayerParameter(name=name, type=kind, bottom=bottoms, top=tops)
    own = getattr(layer, _BLOCKS[kind]) if kind in _BLOCKS else layer
    with located(f"layer {name!r} ({kind})"):
        for key, value in settings.items():
            general = key not in own.DESCRIPTOR.fields_by_name and key in layer.DESCRIPTOR.fields_by_name
            assign_proto(layer if general else own, key, value)
    return layer


class Function:
    """One layer, not yet named."""

    def __init__(self, type_name: str, inputs: tuple[Top, ...], params: dict[str, Any]) -> None:
        for index, bottom in enumerate(inputs):
            if not isinstance(bottom, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.type_name, self.inputs, self.params = type_name, inputs, params
        self.ntop: int = params.pop("ntop", 1)
        self.in_place: bool = params.pop("in_place", False)
        self.tops = tuple(Top(self, index) for index in range(self.ntop))


@dataclass(frozen=True)
class Top:
    """The `n`th output of a layer."""

    fn: Function
    n: int

    def to_proto(self) -> Message:
        return to_proto(self)


def _in_order(ends: Iterable[Top | Function]) -> Iterator[Function]:
    """Each layer that `ends` need, after its inputs. There is no recursion, so a network may be of any depth."""
    done: set[Function] = set()
    pending = [end.fn if isinstance(end, Top) else end for end in ends][::-1]
    while pending:
        waiting = [top.fn for top in pending[-1].inputs if top.fn not in done]
        if waiting:
            pending += waiting[::-1]
        elif (function := pending.pop()) not in done:
            done.add(function)
            yield function


def _net_message(ends: Iterable[Top | Function], names: dict[Top | Function, str]) -> Message:
    counts: Counter[str] = Counter()

    def name_of(thing: Top | Function, kind: str) -> str:
        if thing not in names:
            counts[kind] += 1
            names[thing] = f"{kind}{counts[kind]}"
        return names[thing]

    net, blobs = pb.NetParameter(), dict[Function, list[str]]()
    for function in _in_order(ends):
        kind = function.type_name
        bottoms = [blobs[top.fn][top.n] for top in function.inputs]
        tops = bottoms if function.in_place else [name_of(top, kind) for top in function.tops]
        name = name_of(function.tops[0] if function.tops and function not in names else function, kind)
        net.layer.append(layer_message(name, kind, bottoms, tops, function.params))
        blobs[function] = list(net.layer[-1].top)
    return net


def to_proto(*tops: Top) -> Message:
    """A NetParameter of the layers that `tops` need, named after their types."""
    return _net_message(tops, {})


class NetSpec:
    """Tops by name: assign them as attributes or items, then call `to_proto`."""

    tops: dict[str, Any]

    def __init__(self) -> None:
        super().__setattr__("tops", {})

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tops

    __setattr__ = __setitem__

    def __getattr__(self, name: str) -> Any:
        tops = vars(self).get("tops", {})
        if name not in tops:
            raise AttributeError(f"no top {name!r}.{suggest(name, tops)}")
        return tops[name]

    def keys(self) -> list[str]:
        return list(self.tops)

    def to_proto(self) -> Message:
        return _net_message(self.tops.values(), {top: name for name, top in self.tops.items()})


class Layers:
    """`layers.Type(*bottoms, **settings)` gives a top: with `ntop`, a tuple of them, or the layer if it has none."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("__"):
            raise AttributeError(type_name)

        def add(*bottoms: Top, **settings: Any) -> Any:
            function = Function(type_name, bottoms, settings)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return add


class Parameters:
    """The constants of settings blocks, such as `params.Pooling.MAX`."""

    def __getattr__(self, type_name: str) -> Any:
        return getattr(pb, f"{type_name}Parameter")


layers = Layers()
params = Parameters()
