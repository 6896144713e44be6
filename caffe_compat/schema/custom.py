"""The settings of a user's own layer as plain values. Its block needs no entry in the schema."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.text import layer_text

_CLOSERS = {"{": "}", "<": ">"}
_TRUTHS = {"true": True, "True": True, "false": False, "False": False}


def own_settings(layer: Message) -> dict[str, Any]:
    """The fields of all of a layer's `..._param` and unknown blocks.

    A field that repeats, or is written in brackets, is a list. An inner block is a dict, and an enum's value a string.
    """
    settings: dict[str, Any] = {}
    for fields in block_settings(layer):
        for repeated in settings.keys() & fields.keys():
            raise CaffeCompatError(f"{repeated} is set in two blocks")
        settings |= fields
    return settings


def block_settings(layer: Message) -> Iterator[dict[str, Any]]:
    """As `own_settings`, for each block by itself."""
    for name, text in _block_texts(layer):
        try:
            yield _fields(text_format.Tokenizer(text.split("\n")), "")
        except (text_format.ParseError, ValueError) as error:
            raise CaffeCompatError(f"cannot read {name}: {str(error).rpartition(' : ')[2][:200]}") from None


def _block_texts(layer: Message) -> Iterator[tuple[str, str]]:
    for field, block in layer.ListFields():
        if field.name.endswith("_param"):
            unknown = [each for each in layer.unknown_field if each.place[:1] == [field.name]]
            text = layer_text(pb.LayerParameter(**{field.name: block}, unknown_field=unknown))
            yield field.name, text.partition("{")[2].rpartition("}")[0]
    yield from ((block.name, block.text) for block in layer.custom_block)


def _fields(tokens: text_format.Tokenizer, closer: str) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    bracketed = set()
    while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
        name = tokens.ConsumeIdentifier()
        values = found.setdefault(name, [])
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            bracketed.add(name)
            while not tokens.TryConsume("]"):
                values.append(_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_value(tokens))
        tokens.TryConsume(",") or tokens.TryConsume(";")
    return {name: values if name in bracketed or len(values) > 1 else values[0] for name, values in found.items()}


def _value(tokens: text_format.Tokenizer) -> Any:
    for opener, closer in _CLOSERS.items():
        if tokens.TryConsume(opener):
            return _fields(tokens, closer)
    if tokens.token.startswith(("'", '"')):
        return tokens.ConsumeString()
    for number in (tokens.ConsumeInteger, tokens.ConsumeFloat):
        try:
            return number()
        except text_format.ParseError:
            continue
    word = tokens.ConsumeIdentifier()
    return _TRUTHS.get(word, word)
