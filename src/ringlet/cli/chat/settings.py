"""The options that `/set` and `/think` change."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from typing import cast, get_type_hints

from pydantic import TypeAdapter, ValidationError

from ringlet.errors import InputError
from ringlet.llm.options import GenerationParams, Options
from ringlet.text import ChatOptions
from ringlet.text.chat_params import EFFORTS

_TYPES = {
    name: kind
    for name, kind in get_type_hints(Options).items()
    if name not in ("logit_bias", "stop_token_ids", "dry_sequence_breakers", "lora_scales")
}
_ALIASES = {"temp": "temperature", "n": "max_tokens", "num_predict": "max_tokens"}  # the flags' and Ollama's
THINKING: dict[str, ChatOptions] = {
    "on": {"thinking": True},
    "off": {"thinking": False},
    "default": {},
    **{effort: {"reasoning_effort": effort} for effort in EFFORTS},
}


def parse_option(text: str) -> Options:
    """Read `NAME VALUE` or `NAME=VALUE`. The value `default` gives None, which leaves the option unset."""
    name, _, value = re.sub(r"\s*[=\s]\s*", " ", text.removeprefix("parameter "), count=1).partition(" ")
    name = name.lstrip("-").replace("-", "_").lower()
    if (name := _ALIASES.get(name, name)) not in _TYPES:
        raise InputError(f"There is no option {name!r}. /set alone lists them.")
    try:
        parsed = None if value == "default" else TypeAdapter(_TYPES[name]).validate_python(value)
    except ValidationError as error:
        raise InputError(
            f"{name} cannot be {value!r}. {error.errors()[0]['msg'].partition(',')[0]}."
        ) from None
    return cast(Options, {name: parsed})


def describe(params: GenerationParams, names: Iterable[str] = _TYPES) -> str:
    values = asdict(params.sampling) | vars(params) | {"stop": [*params.stops] or None}
    values["samplers"] = ";".join(params.sampling.samplers)
    shown = {name: values.get(name) for name in names}
    return "\n".join(
        f"{name:<19}{'not set' if value is None else f'{value:g}' if isinstance(value, float) else value}"
        for name, value in shown.items()
    )
