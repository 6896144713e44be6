"""NetSpec's settings, wired by blob name and printed for people: one or two lines a layer, with comments."""

import textwrap
from collections.abc import Sequence
from typing import Any

from google.protobuf import text_format

from caffe_compat.pycaffe.net_spec import assign_proto, layer_message
from caffe_compat.schema.messages import Message, pb

WIDTH = 120
_WIRING = ("name", "type", "bottom", "top")


class Draft:
    """A network being written. `str` gives its prototxt; `fields` are the NetParameter's, such as `model_info`."""

    def __init__(self, name: str, comment: str = "", **fields: Any) -> None:
        self._pieces = [message_text(pb.NetParameter, comment, name=name, **fields).rstrip()]

    def note(self, comment: str = "") -> None:
        """Start a paragraph."""
        self._pieces += ["", *_comment_lines(comment)]

    def add(self, name: str, kind: str, *bottoms: str, top: str | Sequence[str] | None = None, **settings: Any) -> str:
        """Add a layer with `settings` as NetSpec takes them. Gives its first top, which by default is `name`."""
        tops = [name] if top is None else [top] if isinstance(top, str) else list(top)
        self._pieces.append(_layer_text(layer_message(name, kind, bottoms, tops, settings)))
        return tops[0] if tops else name

    def __str__(self) -> str:
        return "\n".join(self._pieces) + "\n"


def message_text(kind: Message, comment: str = "", **fields: Any) -> str:
    """A message such as a SolverParameter, one field a line in the order given."""
    lines = _comment_lines(comment)
    for name, value in fields.items():
        assign_proto(message := kind(), name, value)
        lines += _lines(message, "")
    return "\n".join(lines) + "\n"


def _comment_lines(comment: str) -> list[str]:
    return [f"# {line}".rstrip() for part in comment.splitlines() for line in textwrap.wrap(part, WIDTH - 2) or [""]]


def _entries(message: Message) -> list[tuple[str, Message | str]]:
    """The fields in the schema's order, each with a block or with its value as text."""
    entries: list[tuple[str, Message | str]] = []
    for field, value in sorted(message.ListFields(), key=lambda pair: pair[0].index):
        values = list(value) if hasattr(value, "extend") else [value]
        if field.message_type:
            entries += [(field.name, block) for block in values]
        else:
            text = text_format.MessageToString(type(message)(**{field.name: value}), as_utf8=True)
            shown = [line.partition(": ")[2].removesuffix(".0") for line in text.splitlines()]
            entries.append((field.name, shown[0] if len(shown) == 1 else f"[{', '.join(shown)}]"))
    return entries


def _one_line(name: str, value: Message | str) -> str:
    if isinstance(value, str):
        return f"{name}: {value}"
    return " ".join([name, "{", *(_one_line(*entry) for entry in _entries(value)), "}"])


def _entry_lines(name: str, value: Message | str, indent: str) -> list[str]:
    line = indent + _one_line(name, value)
    if len(line) <= WIDTH - 2 or (isinstance(value, str) and not value.startswith("[")):
        return [line]
    if isinstance(value, str):
        return _packed(line.replace(", ", ",\n").split("\n"), indent + "  ")
    return [f"{indent}{name} {{", *_lines(value, indent + "  "), f"{indent}}}"]


def _lines(message: Message, indent: str) -> list[str]:
    return [line for name, value in _entries(message) for line in _entry_lines(name, value, indent)]


def _packed(pieces: Sequence[str], indent: str = "  ") -> list[str]:
    """As many pieces to a line as fit."""
    lines = list(pieces[:1])
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) < WIDTH - 2:
            lines[-1] += f" {piece}"
        else:
            lines.append(indent + piece)
    return lines


def _layer_text(layer: Message) -> str:
    entries = _entries(layer)
    pieces = ["layer {", *(_one_line(name, value) for name, value in entries if name in _WIRING)]
    nested: list[str] = []
    for name, value in entries:
        lines = [] if name in _WIRING else _entry_lines(name, value, "  ")
        if len(lines) == 1 and not nested:
            pieces.append(lines[0].lstrip())
        else:
            nested += lines
    return "\n".join(_packed(pieces) + nested) + ("\n}" if nested else " }")
