"""Reading the names of classes from a text file or a labelmap."""

import json
import re
from contextlib import suppress

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, read_text

_MAX_BYTES = 16 << 20
_QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
# A labelmap's comments, fields and closing braces.
_LABELMAP_TOKEN = re.compile(rf"#.*|(\w+)\s*:\s*({_QUOTED}|-?\d{{1,9}})|(\}})")
_NUMBERED = re.compile(r"""["']?(\d{1,9})["']?(?:\s*[:,;]\s*|\.?\s+)(.*[^\W\d].*)""")
_SYNSET = re.compile(r"^n\d{8}[\s,:]+")


def read_label_file(path: PathLike) -> list[str] | dict[int, str]:
    """The names in order, or by class number where the file gives numbers."""
    text = read_text(path, _MAX_BYTES).strip()
    labels = _labelmap(text, path) if re.search(r"(?m)^[ \t]*item\s*:?\s*\{", text) else _listed(text)
    if not labels:
        raise CaffeCompatError(f"{path}: expected a line for each class, or a labelmap")
    return labels


def _labelmap(text: str, path: PathLike) -> dict[int, str]:
    """SSD's, or TensorFlow's, which says `id` for `label`."""
    labels: dict[int, str] = {}
    item: dict[str, str] = {}
    for field, value, end in _LABELMAP_TOKEN.findall(text):
        if field:
            item[field] = _unquoted(value)
        elif end:
            number, name = item.get("label", item.get("id", "")), item.get("display_name") or item.get("name")
            if not (number.isdecimal() and name) or labels.setdefault(int(number), name) != name:
                raise CaffeCompatError(f"{path}: item {len(labels) + 1} needs a name, and a label of its own")
            item = {}
    return labels


def _listed(text: str) -> list[str] | dict[int, str]:
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case list(names):
                return list(map(str, names))
            case dict(names):  # Keras's file has [synset, name] for each number
                return {int(key): str(name[-1] if isinstance(name, list) else name) for key, name in names.items()}
    if re.match(r"""[{\[]\s*(\d+\s*:\s*)?["']""", text):  # as copied from a program
        lines = re.findall(rf"(?:\d+\s*:\s*)?(?:{_QUOTED})", text)
    else:
        lines = [line.strip() for line in text.split("\n") if line.strip()]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    numbers = [int(match[1]) for match in numbered]
    # Names may start with a number too, as in "0 to 2", "4 to 6".
    if len(set(numbers)) == len(lines) and sorted(numbers)[:2] in ([0, 1], [1, 2], [0], [1]):
        return {number: _name(match[2]) for number, match in zip(numbers, numbered, strict=True)}
    return list(map(_name, lines))


def _name(text: str) -> str:
    return _SYNSET.sub("", _unquoted(text))


def _unquoted(text: str) -> str:
    return re.sub(r"""\\(["'\\])""", r"\1", text[1:-1]) if re.fullmatch(_QUOTED, text) else text
