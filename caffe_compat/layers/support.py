"""What a prototxt asks for and we lack: layer types, plugins and fields."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from caffe_compat.errors import CaffeCompatError, suggest
from caffe_compat.layers import registry
from caffe_compat.layers.python import missing_plugin
from caffe_compat.schema.messages import Message, describe
from caffe_compat.schema.spellings import BVLC_TYPES, TYPES

_MOST_LISTED = 20


@dataclass(frozen=True)
class Missing:
    """`kind` is "type", "plugin" or "field". An error gives one `problem` for each kind and name."""

    kind: str
    name: str
    problem: str
    is_typo: bool = False


def missing_in(spec: Message) -> Iterator[Missing]:
    """All that keeps a layer from being built as it is written."""
    layer_class = registry.LAYER_TYPES.get(spec.type)
    if layer_class is None:
        hint = _suggest_type(spec.type)
        yield Missing("type", spec.type, f"{describe(spec)}.{hint}", bool(hint))
        return
    if spec.type == "Python" and layer_class.built_in and (problem := missing_plugin(spec.python_param)):
        yield Missing("plugin", spec.python_param.module, f"{describe(spec)}: {problem}.")
    for block in () if layer_class.custom_settings else spec.custom_block:
        hint = suggest(block.name, spec.DESCRIPTOR.fields_by_name)
        yield Missing("field", block.name, f"{describe(spec)}: no field {block.name!r}.{hint}", bool(hint))
    for each in spec.unknown_field:
        # A user's layer gets what it adds to known blocks through `settings`.
        is_own = not layer_class.built_in and (spec.custom_block or not each.is_typo)
        is_setting = is_own and spec.type not in BVLC_TYPES and "".join(each.place[:1]).endswith("_param")
        if not (is_setting or is_in_weight_filler(each)):
            yield Missing("field", ".".join([*each.place, each.name]), each.problem, each.is_typo)


def is_in_weight_filler(unknown: Message) -> bool:
    """Such a field matters only if the filler is used."""
    return any(name.endswith("filler") and name != "data_filler" for name in unknown.place)


def require_supported(specs: Sequence[Message]) -> None:
    """One error for all that is missing, each at its first use."""
    found: dict[tuple[str, str], Missing] = {}
    for each in (each for spec in specs for each in missing_in(spec)):
        found.setdefault((each.kind, each.name), each)
    listed = list(found.values())[:_MOST_LISTED]
    types = [each for each in listed if each.kind == "type"]
    parts = [each.problem for each in listed if each.kind != "type"]
    if types:
        parts += [f"{'Also ' if parts else ''}unsupported layer types:", *(each.problem for each in types)]
    if len(found) > len(listed):
        parts.append(f"And {len(found) - len(listed)} more.")
    if types:
        parts.append(
            f"To add one, put @caffe_compat.register_layer({types[0].name!r}) on a torch module in FILE.py "
            "and pass --plugin FILE.py"
        )
    if parts:
        raise CaffeCompatError(" ".join(parts).removesuffix("."))


def _suggest_type(name: str) -> str:
    """A further or another capital or digit makes another layer, such as CReLU or Pooling3D, and no typo."""
    marks = re.sub("[^A-Z0-9]", "", name)
    known = [*registry.LAYER_TYPES, *TYPES]
    return suggest(name, (it for it in known if it.lower() == name.lower() or re.sub("[^A-Z0-9]", "", it) == marks))
