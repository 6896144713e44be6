"""Prototxt text to messages and back, with errors that name the line and the nearest field."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from google.protobuf import text_format

from caffe_compat.errors import CaffeCompatError, located, suggest
from caffe_compat.files import PathLike, read_text
from caffe_compat.schema.messages import Message, copied, pb
from caffe_compat.schema.templates import fill_variables

MAX_TEXT_BYTES = 4 << 20
MAX_NESTING = 32
MAX_LAYERS = 20_000
MAX_WORD = 10_000
_INLINE_NETS = ("net_param", "train_net_param", "test_net_param")

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|\w+|[{}<>\n]""")
_UNKNOWN_FIELD = re.compile(r'Message type "caffe\.([\w.]+)" has no field named "(\w+)"')
_UNKNOWN_VALUE = re.compile(r'Enum type "caffe\.([\w.]+)" has no value named (\w+)')


@dataclass
class _Block:
    """A `name { ... }` in the text. `body` is where its content starts."""

    name: str
    line: int
    start: int
    body: int
    end: int = 0
    children: list["_Block"] = field(default_factory=list)


def _outline(text: str, origin: PathLike) -> list[_Block]:
    """The nested blocks. Protobuf keeps no positions, and would recurse without limit."""
    stack = [_Block("", 0, 0, 0)]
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
            if len(stack[-1].children) >= MAX_LAYERS:
                raise CaffeCompatError(f"{origin}: line {line}: there are more than {MAX_LAYERS:,} layers or blocks")
            stack[-1].children.append(block := _Block(name, line, start, token.end()))
            stack.append(block)
        elif first in "}>" and len(stack) > 1:
            name = stack[-1].name  # the next of `name: [{...}, {...}]`
            stack.pop().end = start = token.end()
        elif first not in "#\"'}>":
            name, start = token[0], token.start()
    if len(stack) > 1:
        raise CaffeCompatError(f"{origin}: line {stack[1].line}: this `{stack[1].name}` block is never closed")
    return stack[0].children


def _networks(message: Message, blocks: list[_Block]) -> Iterator[tuple[Message, list[_Block]]]:
    """A parsed network, or those written inside a solver, each with its blocks."""
    if isinstance(message, pb.NetParameter):
        yield message, blocks
    for name in _INLINE_NETS if isinstance(message, pb.SolverParameter) else ():
        nets = getattr(message, name) if name == "test_net_param" else [getattr(message, name)]
        yield from zip(nets, (block.children for block in blocks if block.name == name), strict=False)


def _layers(message: Message, blocks: list[_Block]) -> Iterator[tuple[Message, _Block]]:
    """The layers of a parsed network or solver, each with its block."""
    for (net, children), name in itertools.product(_networks(message, blocks), ("layer", "layers")):
        yield from zip(getattr(net, name), (block for block in children if block.name == name), strict=False)


def _custom_blocks(layer: _Block, text: str) -> list[_Block]:
    """The blocks that the schema lacks. A layer that has one is a fork's, so it may also have added to known blocks."""
    known = pb.LayerParameter.DESCRIPTOR.fields_by_name
    if layer.name != "layer" or all(block.name in known for block in layer.children):
        return []
    return [block for block in layer.children if block.name not in known or _has_unknown_fields(block, text)]


def _has_unknown_fields(block: _Block, text: str) -> bool:
    try:
        text_format.Parse(text[block.start : block.end], pb.LayerParameter())
    except (text_format.ParseError, ValueError) as error:
        return block.name.endswith("_param") and bool(_UNKNOWN_FIELD.search(str(error)))
    return False


def _blanked(text: str, blocks: Iterable[_Block]) -> str:
    """The text without those blocks, every other character keeping its line."""
    pieces, position = [], 0
    for block in blocks:
        pieces += [text[position : block.start], "\n" * text.count("\n", block.start, block.end)]
        position = block.end
    return "".join(pieces) + text[position:]


def _reworded(error: text_format.ParseError, kind: Message) -> str:
    cause = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error))
    pool = kind.DESCRIPTOR.file.pool
    if unknown := _UNKNOWN_FIELD.search(cause):
        owner, name = unknown.groups()
        for other, what in ((pb.NetParameter, "network"), (pb.SolverParameter, "solver")):
            if owner == kind.DESCRIPTOR.name and name in other.DESCRIPTOR.fields_by_name:
                return f"{name!r} belongs in a {what} file, which is not what is expected here"
        fields = pool.FindMessageTypeByName(f"caffe.{owner}").fields_by_name
        return f"{owner} has no field {name!r}.{suggest(name, fields)}"
    if unknown := _UNKNOWN_VALUE.search(cause):
        owner, name = unknown.groups()
        return f"{owner} has no value {name}.{suggest(name, pool.FindEnumTypeByName(f'caffe.{owner}').values_by_name)}"
    return cause[:200]


def parse_text(text: str, kind: Message, origin: PathLike = "prototxt") -> Message:
    """Text as a message of class `kind`. A network's layers get their `source_line` and `custom_block`s."""
    if text.startswith("version https://git-lfs"):
        raise CaffeCompatError(f"{origin}: this is a Git LFS pointer; fetch the real file with `git lfs pull`")
    if text.lstrip().startswith("<"):
        raise CaffeCompatError(f"{origin}: this is a web page, not a prototxt; download the raw file")
    text = text.encode(errors="surrogateescape").decode(errors="replace")  # as names in a caffemodel are read
    if kind is pb.NetParameter:
        with located(origin):
            text = fill_variables(text)
    blocks = _outline(text, origin)
    inline = [layer for net in blocks if net.name in _INLINE_NETS for layer in net.children]
    custom = {layer.body: _custom_blocks(layer, text) for layer in (blocks if kind is pb.NetParameter else inline)}
    message = kind()
    try:
        text_format.Parse(_blanked(text, itertools.chain(*custom.values())), message)
    except text_format.ParseError as error:
        line = f"line {error.GetLine()}: " if error.GetLine() else ""
        raise CaffeCompatError(f"{origin}: {line}{_reworded(error, kind)}") from None
    except ValueError as error:
        raise CaffeCompatError(f"{origin}: {error}") from None
    for layer, block in _layers(message, blocks):
        layer.source_line = block.line
        for child in custom[block.body]:
            layer.custom_block.add(name=child.name, text=text[child.body : child.end - 1])
    return message


def read_prototxt(path: PathLike) -> str:
    """A prototxt's text, or the reason why this file cannot be one."""
    if str(path).lower().endswith((".caffemodel", ".solverstate", ".safetensors", ".h5", ".pt", ".pth")):
        raise CaffeCompatError(f"{path}: these are weights, but a prototxt is expected here. Are the two swapped?")
    return read_text(path, MAX_TEXT_BYTES)


def read_message(path: PathLike, kind: Message) -> Message:
    return parse_text(read_prototxt(path), kind, path)


def net_text(net: Message) -> str:
    """A network as prototxt, the reverse of `parse_text`."""
    head = copied(net)
    head.ClearField("layer")
    pieces = [text_format.MessageToString(head, as_utf8=True)]
    for layer in map(copied, net.layer):
        custom = "".join(f"  {block.name} {{{block.text}}}\n" for block in layer.custom_block)
        layer.ClearField("custom_block")
        layer.ClearField("source_line")
        pieces.append(f"layer {{\n{text_format.MessageToString(layer, as_utf8=True, indent=2)}{custom}}}\n")
    return "".join(pieces)
