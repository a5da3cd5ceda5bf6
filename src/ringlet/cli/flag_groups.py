"""Lets a command take its flags in groups, each of which one function declares and resolves."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from typer import Option

Command = Callable[..., None]


def option(*names: str, metavar: str, help: str, **more: Any) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False, **more)


def flag_groups(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Replace each named parameter of a command with its function's flags, and pass it the result."""
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**arguments: object) -> None:
            results = {
                name: group(**{flag: arguments.pop(flag) for flag in flags[name]})
                for name, group in groups.items()
            }
            command(**arguments, **results)

        parameters = [
            each.replace(kind=each.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for each in (flags[name].values() if name in flags else [own])
        ]
        vars(with_flags)["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate
