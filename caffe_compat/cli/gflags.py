"""The spellings of gflags, which Caffe's tools use: one dash or two, `--noNAME`, and `--NAME=false`."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from caffe_compat.errors import CaffeCompatError

# The metavar of a repeatable option that may also be followed by a second value.
PLACES = "PATH [LABELS]"
_PREFIXES = dict.fromkeys(("true", "t", "yes", "y", "1"), "--") | dict.fromkeys(("false", "f", "no", "n", "0"), "--no")


def flag(name: str, help: str, **settings: Any) -> Any:
    return typer.Option(f"--{name}", f"-{name}", help=help, **settings)


def switch(name: str, help: str) -> Any:
    return typer.Option(f"--{name}/--no{name}", f"-{name}/-no{name}", help=help)


def without_switch_values(arguments: list[str], parameters: Iterable[Any]) -> list[str]:
    """`--NAME=true` and `--NAME=false` as `--NAME` and `--noNAME`, which the parser knows."""
    negations = {name for each in parameters for name in each.secondary_opts}

    def respelt(argument: str) -> str:
        option, _, value = argument.lower().partition("=")
        name = option.lstrip("-")
        return (
            _PREFIXES[value] + name
            if name != option and f"--no{name}" in negations and value in _PREFIXES
            else argument
        )

    return list(map(respelt, arguments))


def with_second_values(arguments: list[str], parameters: Iterable[Any]) -> list[str]:
    """`--data A B` as `--data A --data B`, since the parser knows no optional value."""
    options = {name for each in parameters if each.metavar == PLACES for name in each.opts}
    respelt = []
    for before, previous, argument in zip(["", "", *arguments], ["", *arguments], arguments, strict=False):
        option = previous.partition("=")[0] if before not in options and "=" in previous else before
        respelt += [option, argument] if option in options and not argument.startswith("-") else [argument]
    return respelt


def _require_lmdb(backend: str) -> str:
    if backend.lower() != "lmdb":
        raise CaffeCompatError(f"--backend {backend}: only lmdb is supported; give data_param `backend: LMDB`")
    return backend


Backend = Annotated[str, flag("backend", "Only lmdb.", callback=_require_lmdb)]
