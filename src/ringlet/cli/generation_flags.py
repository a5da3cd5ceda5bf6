"""The flags that shape a reply. `run` applies them, and `serve` takes them as defaults for requests."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from ringlet.cli.adapters import is_number
from ringlet.cli.flag_groups import option
from ringlet.cli.text_input import read_text
from ringlet.errors import InputError

if TYPE_CHECKING:
    from ringlet.llm.options import Options
    from ringlet.text import ChatOptions

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

TemplateText = Annotated[
    str | None, option(metavar="JINJA", help="Chat template: Jinja, or a name such as chatml.")
]
TemplateFile = Annotated[Path | None, option(metavar="FILE", help="Jinja chat template.")]


def template_flags(chat_template: TemplateText = None, chat_template_file: TemplateFile = None) -> str | None:
    if chat_template_file:
        return read_text(chat_template_file) or None
    if not chat_template:
        return None

    from ringlet.text.default_template import template_source

    return template_source(chat_template)


def sampling_flags(
    max_tokens: Annotated[
        int | None, option("-n", "--max-tokens", min=1, metavar="N", help="Maximum reply tokens.")
    ] = None,
    temp: Annotated[float | None, option(metavar="T", help="Temperature; 0 is greedy.")] = None,
    top_k: Annotated[int | None, option(metavar="K", help="Top-k cutoff; 0 is off.")] = None,
    top_p: Annotated[float | None, option(metavar="P", help="Top-p mass; 1 is off.")] = None,
    min_p: Annotated[float | None, option(metavar="P", help="Min-p cutoff; 0 is off.")] = None,
    repeat_penalty: Annotated[float | None, option(metavar="X", help="Repetition penalty.")] = None,
    presence_penalty: Annotated[float | None, option(metavar="X", help="Presence penalty.")] = None,
    frequency_penalty: Annotated[float | None, option(metavar="X", help="Frequency penalty.")] = None,
    repeat_last_n: Annotated[int | None, option(metavar="N", help="Penalize the last N tokens.")] = None,
    seed: Annotated[int | None, option(metavar="N", help="Random seed, for a repeatable reply.")] = None,
    logit_bias: Annotated[
        list[str] | None,
        option(metavar="ID+X", help="Bias of a token, as 15043+1 or 2-inf. Repeats."),
    ] = None,
    ignore_eos: Annotated[bool, Option(help="Ban the end tokens.")] = False,
    stop: Annotated[list[str] | None, option(metavar="TEXT", help="Stop string. Repeats.")] = None,
    escape: Annotated[bool, Option(help="Read backslash escapes in stop strings.")] = True,
    cache_prompt: Annotated[bool, Option(help="Use the prefix cache.")] = True,
) -> "Options":
    from ringlet.llm.options import Options, resolve_options

    options = Options(
        max_tokens=max_tokens, temperature=temp, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed,
        repeat_penalty=repeat_penalty, presence_penalty=presence_penalty, frequency_penalty=frequency_penalty,
        repeat_last_n=repeat_last_n, cache_prompt=cache_prompt, ignore_eos=ignore_eos,
        logit_bias=dict(map(_bias, logit_bias or ())),
        stop=[unescaped(each) if escape else each for each in stop or () if each],
    )  # fmt: skip
    resolve_options(options)  # refuses a bad option before any download
    return options


def reasoning_flags(
    chat_template_kwargs: Annotated[str, option(metavar="JSON", help="Chat template variables.")] = "{}",
    reasoning: Annotated[Literal["on", "off", "auto"], Option(help="Whether the model reasons.")] = "auto",
    reasoning_effort: Annotated[
        str | None, option(metavar="LEVEL", help="Reasoning effort, from none and low to max.")
    ] = None,
    reasoning_budget: Annotated[int | None, option(metavar="N", help="Maximum reasoning tokens.")] = None,
    reasoning_preserve: Annotated[
        bool | None, Option(help="Keep earlier turns' reasoning, if the template can.", show_default=False)
    ] = None,
) -> "ChatOptions":
    variables = _json_object("--chat-template-kwargs", chat_template_kwargs, '{"enable_thinking": false}')

    from ringlet.text import ChatOptions, resolve_chat_params

    chat = ChatOptions(
        thinking={"on": True, "off": False}.get(reasoning),
        reasoning_effort=reasoning_effort,
        reasoning_budget=reasoning_budget,
        chat_template_kwargs=({} if reasoning_preserve is None else {"preserve_thinking": reasoning_preserve})
        | variables,
    )
    resolve_chat_params(chat)
    return chat


def constraint_flags(
    grammar: Annotated[str | None, option(metavar="GBNF", help="Grammar of an answer.")] = None,
    grammar_file: Annotated[Path | None, option(metavar="FILE", help="A file with that grammar.")] = None,
    json_schema: Annotated[str | None, option(metavar="JSON", help="Schema of an answer.")] = None,
    json_schema_file: Annotated[Path | None, option(metavar="FILE", help="A file with that schema.")] = None,
) -> "ChatOptions":
    if sum(map(bool, (grammar, grammar_file, json_schema, json_schema_file))) > 1:
        raise InputError("Give only one of --grammar, --grammar-file, --json-schema and --json-schema-file.")
    if text := read_text(json_schema_file) if json_schema_file else json_schema:
        schema = _json_object("--json-schema", text, '{"type": "object"}')
        return {"response_format": {"type": "json_schema", "schema": schema}}
    return {"grammar": read_text(grammar_file) if grammar_file else grammar}


def _bias(text: str) -> tuple[int, float]:
    from ringlet.engine.core.params import MAX_BIAS

    if not ((parts := re.fullmatch(r"\s*([0-9]{1,10})\s*([+-].+)", text)) and is_number(parts[2])):
        raise InputError(f"--logit-bias cannot be {text!r}; give a token's id and a bias, as 15043+1.")
    return int(parts[1]), min(max(float(parts[2]), -MAX_BIAS), MAX_BIAS)


def unescaped(text: str) -> str:
    return re.sub(r"""\\([nrt'"\\])""", lambda found: _ESCAPES.get(found[1], found[1]), text)


def _json_object(flag: str, text: str, example: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise InputError(f"{flag} takes a JSON object, such as {example}.")
