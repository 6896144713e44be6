"""Option groups: a command's parameter whose type is a dataclass stands for one option for each of its fields."""

from collections.abc import Callable
from dataclasses import is_dataclass
from inspect import Parameter, Signature, signature
from typing import Any


def flat_parameters(function: Callable[..., Any]) -> list[Parameter]:
    """The parameters of a command or a group, with each group replaced by its own."""
    flat = []
    for each in signature(function).parameters.values():
        is_group = is_dataclass(each.annotation)
        flat += flat_parameters(each.annotation) if is_group else [each.replace(kind=Parameter.KEYWORD_ONLY)]
    return flat


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` with the flat signature that Typer needs."""

    def expanded(**values: Any) -> None:
        _call(command, values)

    parameters = flat_parameters(command)
    expanded.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    expanded.__doc__ = command.__doc__
    return expanded


def _call(function: Any, values: dict[str, Any]) -> Any:
    """Call a command or make a group, from the flat `values`."""
    types = {name: each.annotation for name, each in signature(function).parameters.items()}
    return function(
        **{name: _call(kind, values) if is_dataclass(kind) else values[name] for name, kind in types.items()}
    )
