"""List files: one sample a line, as people really save them."""

import csv
import json
import re
from dataclasses import dataclass
from pathlib import Path

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, read_text
from caffe_compat.media.images import IMAGE_SUFFIXES

MAX_LIST_BYTES = 1 << 29
_NO_SAMPLE = re.compile(r'#|[\s,;"]*$|sep=.?$')  # a comment, an empty row, or Excel's hint at the separator
_JSON_START = re.compile(r'\s*\[\s*\[\s*"')
_QUOTED_OR_BARE = re.compile(r'"([^"]*)"|([^ ]+)')
# Elsewhere a comma or semicolon is part of a name.
_SEPARATOR_AFTER_PICTURE = re.compile(f'(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})"? *([,;])', re.IGNORECASE)
_BLANK_AFTER_SUFFIX = re.compile(r"(?:(?<=\.[A-Za-z]\w)|(?<=\.[A-Za-z]\w\w)|(?<=\.[A-Za-z]\w\w\w)) +")


@dataclass(frozen=True, slots=True)
class ListLine:
    path: Path
    number: int
    text: str

    @property
    def where(self) -> str:
        return f"{self.path}:{self.number}"

    def fields(self, count: int | None = None) -> list[str]:
        """Split at tabs, or as CSV, or else at blanks outside quotes, or only at those that end a file name."""
        if cells := self.cells():
            fields = list(filter(None, cells))
        else:
            fields = [quoted or bare for quoted, bare in _QUOTED_OR_BARE.findall(self.text)]
            if '"' not in self.text and len(fields) != count:
                names = _BLANK_AFTER_SUFFIX.split(self.text)
                if count == 1:
                    fields = [self.text]
                elif len(names) == count or (count is None and all(Path(name).suffix for name in names)):
                    fields = names
        if count is not None and len(fields) != count:
            raise CaffeCompatError(
                f"{self.where}: expected {count} fields but found {len(fields)}; "
                "separate them with tabs if a path holds blanks"
            )
        return fields

    def cells(self) -> list[str]:
        """The cells of a table's row, empty ones too; none if the line has neither tabs nor CSV's separators."""
        if "\t" in self.text:
            return [cell.strip().strip('"') for cell in self.text.split("\t")]
        if not (separator := _SEPARATOR_AFTER_PICTURE.search(self.text)):
            return []
        try:
            return [
                cell.strip() for cell in next(csv.reader([self.text], delimiter=separator[1], skipinitialspace=True))
            ]
        except csv.Error as error:
            raise CaffeCompatError(f"{self.where}: {error}") from error

    def file(self, field: str, root: PathLike | None = None) -> Path:
        """The file that `field` names, under `root` if given, else beside the list or in the working folder."""
        for name in dict.fromkeys((field, field.replace("\\", "/"))):
            # Caffe glues root_folder to the field, so a field may start with a slash.
            places = [Path(root) / name.lstrip("/"), Path(f"{root}{name}")] if root else []
            for place in (*places, self.path.parent / (root or "") / name, Path(root or "") / name):
                if place.is_file():
                    return place
        looked = f"under {root}" if root else "beside the list or in the working folder"
        raise CaffeCompatError(f"{self.where}: there is no file {field!r} {looked}")


def read_list(path: PathLike) -> list[ListLine]:
    """The lines that are neither blank nor comments. A JSON list of lists has a line for each of its entries."""
    path = Path(path)
    content = read_text(path, MAX_LIST_BYTES)
    stripped = map(str.strip, _json_rows(path, content) if _JSON_START.match(content) else content.split("\n"))
    lines = [ListLine(path, number, text) for number, text in enumerate(stripped, 1) if not _NO_SAMPLE.match(text)]
    if not lines:
        raise CaffeCompatError(f"{path}: the list is empty")
    return lines


def _json_rows(path: Path, content: str) -> list[str]:
    try:
        rows = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CaffeCompatError(f"{path}: starts like JSON, but is not: {error}") from error
    if not all(isinstance(row, list) and all(isinstance(field, str | int) for field in row) for row in rows):
        raise CaffeCompatError(f'{path}: a list in JSON has the form [["a.jpg", "a.png"], ...]')
    return ["\t".join(map(str, row)) for row in rows]
