"""Options that `check`, `draw` and `export` share."""

from typing import Annotated, Literal

import typer

Phase = Annotated[
    Literal["train", "test"], typer.Option("--phase", "-phase", case_sensitive=False, help="Whose layers take part.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="SHAPE", help="HxW for every input, or [INPUT=]NxCxHxW for one. May be repeated."),
]
