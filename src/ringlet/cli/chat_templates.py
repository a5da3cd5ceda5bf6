"""The chat templates that `--chat-template` takes by name."""

import json
from typing import NamedTuple

from ringlet.errors import InputError


class Format(NamedTuple):
    header: str  # ROLE stands for the role's name
    end: str
    roles: dict[str, str] = {}  # noqa: RUF012 (those that the model calls by another name)


_FORMATS = {
    "chatml": Format("<|im_start|>ROLE\n", "<|im_end|>\n"),
    "llama3": Format("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>"),
    "gemma": Format("<start_of_turn>ROLE\n", "<end_of_turn>\n", {"assistant": "model", "system": "user"}),
    "phi3": Format("<|ROLE|>\n", "<|end|>\n"),
    "phi4": Format("<|im_start|>ROLE<|im_sep|>", "<|im_end|>"),
    "zephyr": Format("<|ROLE|>\n", "</s>\n"),
    "granite": Format("<|start_of_role|>ROLE<|end_of_role|>", "<|end_of_text|>\n"),
}
NAMES = ", ".join(_FORMATS)


def template_source(name_or_source: str) -> str:
    if "{{" in name_or_source or "{%" in name_or_source:
        return name_or_source
    if not (known := _FORMATS.get(name_or_source.strip().lower())):
        raise InputError(
            f"--chat-template cannot be {name_or_source!r}; give Jinja or one of {NAMES}, "
            "or leave it out to use the model's own."
        )
    header, end, roles = map(json.dumps, known)
    return (
        f"{{% macro header(r) %}}{{{{ {header}.replace('ROLE', {roles}.get(r, r)) }}}}{{% endmacro %}}"
        f"{{% for m in messages %}}{{{{ header(m.role) ~ m.content ~ {end} }}}}{{% endfor %}}"
        "{% if add_generation_prompt %}{{ header('assistant') }}{% endif %}"
    )
