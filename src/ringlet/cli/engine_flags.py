"""Gives a command the engine's flags, which derive from the fields of `EngineConfig`."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any

from typer import Option

from ringlet.config import OPTIONS, EngineConfig

Command = Callable[..., None]
SPECULATIVE = ("spec_type", "spec_draft_n_max", "model_draft")
BATCHING = ("max_num_seqs", "cache_ram")
PICTURES = ("mmproj", "no_mmproj", "image_min_tokens", "image_max_tokens")
DISK_CACHE = ("cache_dir", "cache_disk")
ALL_LAYERS = 9999
_CPU_MOE = inspect.Parameter(
    "cpu_moe",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, Option("-cmoe", "--cpu-moe", help="Keep all experts in host memory.")],
)


def engine_flags(
    *, without: Collection[str] = (), only: Collection[str] = OPTIONS
) -> Callable[[Command], Command]:
    """Replace a command's `config` parameter with a flag for each option, and pass it the parsed result."""
    names = [
        name for name, option in OPTIONS.items() if option.flags and name in only and name not in without
    ]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**arguments: object) -> None:
            given = {name: arguments.pop(name) for name in names}
            given |= {name: ",".join(each) for name, each in given.items() if isinstance(each, list) and each}
            if arguments.pop("cpu_moe", False):
                given["n_cpu_moe"] = ALL_LAYERS
            command(config=EngineConfig.parse(**given), **arguments)

        own = inspect.signature(command).parameters
        parameters = [*(own[name] for name in own if name != "config"), *map(_parameter, names)]
        parameters += [_CPU_MOE] * ("n_cpu_moe" in names)
        vars(with_flags)["__signature__"] = inspect.Signature(parameters)
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_flags

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    option = OPTIONS[name]
    low, high = option.parser.bounds or (None, None)
    low = None if name == "context" else low  # The release reports `-c 0` as bad input, not as wrong usage.
    flag = Option(*option.flags, metavar=option.metavar or None, help=option.help, min=low, max=high)
    kind: Any = (
        list[str] if option.repeats else int if option.parser.bounds else str if option.metavar else bool
    )
    default = None if option.has_variable else getattr(EngineConfig, name)  # None lets the variable speak.
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind | None, flag]
    )
