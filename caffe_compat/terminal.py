"""Printing text and tables, with control characters escaped."""

from collections.abc import Iterable, Sequence


def plain(text: str) -> str:
    """Text with control characters spelt out, so that a layer or file name cannot drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[str] = ()) -> None:
    """Print aligned columns, never cut short. Those named in `right` are aligned to the right."""
    cells = [[plain(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        columns = zip(header, row, widths, strict=True)
        print("  ".join((cell.rjust if name in right else cell.ljust)(width) for name, cell, width in columns).rstrip())
