"""Prototxt text to messages and back, with errors that name the line and the nearest field."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import text_format
from google.protobuf.descriptor import Descriptor

from caffe_compat.errors import CaffeCompatError, located, suggest
from caffe_compat.files import PathLike, explained, read_text
from caffe_compat.schema.messages import Message, copied, pb
from caffe_compat.schema.spellings import is_hint
from caffe_compat.schema.templates import fill_variables

MAX_TEXT_BYTES = 4 << 20
MAX_NESTING = 32
MAX_LAYERS = 20_000
MAX_WORD = 10_000
_MOST_LISTED = 20
_INLINE_NETS = ("net_param", "train_net_param", "test_net_param")

_STRING = r"""(?:"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?)"""
_TOKEN = re.compile(rf"#.*|{_STRING}|\w+|[{{}}<>\n]")
# What follows the name of a field that is no block.
_VALUE = re.compile(rf"\s*+:\s*+((?>\s*{_STRING})+|\[[^\[\]{{<]*+\]|[-+.\w]+)")
_SEPARATOR = re.compile(r"[ \t]*[,;]?")
_LAYER_MESSAGES = ("LayerParameter", "V1LayerParameter")
_CHECKPOINT_STARTS = (b"PK\3\4", b"\x80")


@dataclass
class _Field:
    """A `name: value` or a `name { ... }` in the text. `body` is where a block's content starts."""

    name: str
    line: int
    start: int
    body: int = 0
    end: int = 0
    value: str = ""
    children: list[_Field] = field(default_factory=list)


@dataclass(frozen=True)
class _Unknown:
    """A field that the schema cannot take, in the message `owner`. `place` leads there from its layer, if any."""

    field: _Field
    owner: Descriptor
    layer: _Field | None
    place: tuple[str, ...]


def _outline(text: str, origin: PathLike) -> list[_Field]:
    """The nested fields. Protobuf keeps no positions, and would recurse without limit."""
    stack, blocks = [_Field("", 0, 0)], [0]
    line, name, start = 1, "", 0
    for token in _TOKEN.finditer(text):
        first = token[0][0]
        if first == "\n":
            line += 1
        elif len(token[0]) > MAX_WORD and first != "#":
            raise CaffeCompatError(f"{origin}: line {line}: a name or value is over {MAX_WORD:,} characters long")
        elif first in "{<":
            if len(stack) > MAX_NESTING:
                raise CaffeCompatError(f"{origin}: line {line}: blocks are nested more than {MAX_NESTING} deep")
            if blocks[-1] >= MAX_LAYERS:
                raise CaffeCompatError(f"{origin}: line {line}: there are more than {MAX_LAYERS:,} layers or blocks")
            stack[-1].children.append(block := _Field(name, line, start, token.end()))
            stack.append(block)
            blocks[-1:] = blocks[-1] + 1, 0
        elif first in "}>" and len(stack) > 1:
            name = stack[-1].name  # the next of `name: [{...}, {...}]`
            stack.pop().end = start = token.end()
            blocks.pop()
        elif first not in "#\"'}>":
            name, start = token[0], token.start()
            if value := _VALUE.match(text, token.end()):
                stack[-1].children.append(_Field(name, line, start, end=value.end(), value=value[1]))
    if len(stack) > 1:
        raise CaffeCompatError(f"{origin}: line {stack[1].line}: this `{stack[1].name}` block is never closed")
    return stack[0].children


def _networks(message: Message, blocks: list[_Field]) -> Iterator[tuple[Message, list[_Field]]]:
    """A parsed network, or those written inside a solver, each with its blocks."""
    if isinstance(message, pb.NetParameter):
        yield message, blocks
    for name in _INLINE_NETS if isinstance(message, pb.SolverParameter) else ():
        nets = getattr(message, name) if name == "test_net_param" else [getattr(message, name)]
        yield from zip(nets, (block.children for block in blocks if block.name == name), strict=False)


def _layers(message: Message, blocks: list[_Field]) -> Iterator[tuple[Message, _Field]]:
    """The layers of a parsed network or solver, each with its block."""
    for (net, children), name in itertools.product(_networks(message, blocks), ("layer", "layers")):
        yield from zip(getattr(net, name), (block for block in children if block.name == name), strict=False)


def _unknown_fields(
    fields: list[_Field], owner: Descriptor, layer: _Field | None = None, place: tuple[str, ...] = ()
) -> Iterator[_Unknown]:
    for each in fields:
        known = owner.fields_by_name.get(each.name)
        enum = known and known.enum_type
        # 3-D forks give pooling a list of sizes.
        is_window = owner.name == "PoolingParameter" and each.name in ("kernel_size", "stride", "pad")
        is_list = is_window and (each.value.startswith("[") or sum(it.name == each.name for it in fields) > 1)
        if known is None or is_list or (enum and each.value.isidentifier() and each.value not in enum.values_by_name):
            yield _Unknown(each, owner, layer, place)
        elif known.message_type and known.message_type.name in _LAYER_MESSAGES:
            is_v0 = any(child.name == "layer" for child in each.children)
            yield from _unknown_fields(each.children, known.message_type, None if is_v0 else each)
        elif each.name in ("include", "exclude"):  # a rule decides whether its layer is looked at
            yield from _unknown_fields(each.children, pb.NetStateRule.DESCRIPTOR)
        elif known.message_type:
            yield from _unknown_fields(each.children, known.message_type, layer, (*place, each.name))


def _blanked(text: str, fields: Iterable[_Field]) -> str:
    """The text without those fields, every other character keeping its line."""
    pieces, position = [], 0
    for each in fields:
        pieces += [text[position : each.start], " ", "\n" * text.count("\n", each.start, each.end)]
        separator = _SEPARATOR.match(text, each.end)
        position = separator.end() if separator else each.end
    return "".join(pieces) + text[position:]


def _problem(unknown: _Unknown) -> tuple[str, str]:
    """What is wrong with a field, and the sentence that offers a near name, if there is one."""
    each, owner = unknown.field, unknown.owner
    if (known := owner.fields_by_name.get(each.name)) and (enum := known.enum_type):
        title = enum.full_name.removeprefix("caffe.")
        return f"line {each.line}: {title} has no value {each.value}.", suggest(each.value, enum.values_by_name)
    for other, what in ((pb.NetParameter, "network"), (pb.SolverParameter, "solver")):
        if owner.name in ("NetParameter", "SolverParameter") and each.name in other.DESCRIPTOR.fields_by_name:
            return f"line {each.line}: {each.name!r} belongs in a {what} file, which is not what is expected here.", ""
    return f"line {each.line}: {owner.name} has no field {each.name!r}.", suggest(each.name, owner.fields_by_name)


def _note(layer: Message, unknown: _Unknown, text: str) -> None:
    """Keep an unknown field with its layer. Whether it matters is known only when a network is built."""
    each = unknown.field
    if each.body and not unknown.place:
        layer.custom_block.add(name=each.name, text=text[each.body : each.end - 1])
    else:
        problem, hint = _problem(unknown)
        written = text[each.start : each.end]
        layer.unknown_field.add(
            place=unknown.place, name=each.name, text=written, problem=problem + hint, is_typo=bool(hint)
        )


def _parse(text: str, message: Message) -> None:
    try:
        text_format.Parse(text, message)
    except (text_format.ParseError, ValueError) as error:
        number = error.GetLine() if isinstance(error, text_format.ParseError) else None
        cause = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error))[:200]
        if "codec can't" in cause:
            cause = r"a backslash in a string starts an escape. In a Windows path, write / or \\ for each \ "
        raise CaffeCompatError(f"{f'line {number}: ' if number else ''}{cause.strip()}") from None


def parse_text(text: str, kind: Message, origin: PathLike = "prototxt") -> Message:
    """Text as a message of class `kind`. A network's layers get their lines, and keep what the schema lacks."""
    if text.startswith("version https://git-lfs"):
        raise CaffeCompatError(f"{origin}: this is a Git LFS pointer; fetch the real file with `git lfs pull`")
    if text.lstrip().startswith("<"):
        raise CaffeCompatError(f"{origin}: this is a web page, not a prototxt; download the raw file")
    text = text.encode(errors="surrogateescape").decode(errors="replace")  # as names in a caffemodel are read
    if kind is pb.NetParameter:
        with located(origin):
            text = fill_variables(text)
    fields, message = _outline(text, origin), kind()
    unknown = list(_unknown_fields(fields, kind.DESCRIPTOR))
    by_layer: dict[int, list[_Unknown]] = {}
    for each in unknown:
        if not is_hint(each.owner.name, each.field.name):
            by_layer.setdefault(each.layer.body if each.layer else 0, []).append(each)
    with located(origin):
        if outside := by_layer.get(0):
            problems = ["".join(_problem(each)) for each in outside[:_MOST_LISTED]]
            raise CaffeCompatError(problems[0] if "belongs in" in problems[0] else " ".join(problems))
        _parse(_blanked(text, (each.field for each in unknown)), message)
    for layer, block in _layers(message, fields):
        layer.source_line = block.line
        for each in by_layer.get(block.body, ()):
            _note(layer, each, text)
    return message


def read_prototxt(path: PathLike) -> str:
    """A prototxt's text, or the reason why this file cannot be one."""
    suffix = Path(path).suffix.lower()
    if suffix in (".caffemodel", ".solverstate", ".safetensors", ".h5") or _is_checkpoint(path):
        raise CaffeCompatError(f"{path}: these are weights, but a prototxt is expected here. Are the two swapped?")
    return read_text(path, MAX_TEXT_BYTES)


def _is_checkpoint(path: PathLike) -> bool:
    """Both PyTorch's files and Faster R-CNN's prototxts are named .pt."""
    if Path(path).suffix.lower() not in (".pt", ".pth"):
        return False
    with explained("read", path), Path(path).open("rb") as file:
        return file.read(4).startswith(_CHECKPOINT_STARTS)


def read_message(path: PathLike, kind: Message) -> Message:
    return parse_text(read_prototxt(path), kind, path)


def net_text(net: Message) -> str:
    """A network as prototxt, the reverse of `parse_text`."""
    head = copied(net)
    head.ClearField("layer")
    pieces = [text_format.MessageToString(head, as_utf8=True)]
    pieces += [f"layer {{\n{layer_text(layer)}}}\n" for layer in net.layer]
    return "".join(pieces)


def layer_text(layer: Message) -> str:
    """A layer's fields as prototxt, with those that the schema lacks."""
    known = copied(layer)
    for name in ("source_line", "custom_block", "unknown_field"):
        known.ClearField(name)
    text = "\n" + text_format.MessageToString(known, as_utf8=True, indent=2)
    for each in layer.unknown_field:
        position = 0
        for depth, name in enumerate(each.place, 1):
            opening = f"\n{'  ' * depth}{name} {{"
            position = text.index(opening, position) + len(opening)
        closing = text.index(f"\n{'  ' * len(each.place)}}}", position) if each.place else len(text) - 1
        text = f"{text[:closing]}\n{'  ' * (len(each.place) + 1)}{each.text}{text[closing:]}"
    return text[1:] + "".join(f"  {block.name} {{{block.text}}}\n" for block in layer.custom_block)
