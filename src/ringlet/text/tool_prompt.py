"""Adds tool calling to templates that lack it, by describing a syntax, usually Hermes's, in messages."""

import json
from collections.abc import Sequence
from typing import Any

from ringlet.text.history import Turn, result_text
from ringlet.text.parsers import CallListParser

_TOOL_PROMPT = """\
You can call these functions:
<tools>
{}
</tools>
To call one, write its name and its arguments in this form. Its result will come in the next message.
{}"""
_EXAMPLE = {"name": "the function", "arguments": {"a parameter": "its value"}}


def with_tool_prompt(turns: Sequence[Turn], tools: Sequence[dict[str, Any]]) -> list[Turn]:
    plain: list[Turn] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        if turn["role"] != "tool":
            text = "\n".join(filter(None, [turn["content"], *map(_call_text, turn.get("tool_calls", []))]))
            plain.append(
                {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": text}
            )
            continue
        result = result_text(turn)
        if before and before["role"] == "tool":
            result = f"{plain.pop()['content']}\n{result}"
        plain.append({"role": "user", "content": result})
    return with_tool_list(plain, tools)


def with_tool_list(
    turns: Sequence[Turn], tools: Sequence[dict[str, Any]], parser: CallListParser | None = None
) -> list[Turn]:
    """Describe the tools in the system message, with an example in the parser's syntax or else Hermes's."""
    if not tools:
        return list(turns)
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    prompt = _TOOL_PROMPT.format(
        listed, parser.write([_EXAMPLE]) if parser else _call_text({"function": _EXAMPLE})
    )
    own = [turn["content"] for turn in turns[:1] if turn["role"] == "system"]
    return [{"role": "system", "content": "\n\n".join([*own, prompt])}, *turns[len(own) :]]


def with_calls_as_text(turns: Sequence[Turn], parser: CallListParser) -> list[Turn]:
    """Write each turn's calls into its text, for a template that knows results but drops calls."""
    plain = [dict(turn) for turn in turns]
    for turn in plain:
        if calls := turn.pop("tool_calls", None):
            turn["content"] += parser.write([call["function"] for call in calls])
    return plain


def _call_text(call: dict[str, Any]) -> str:
    body = {key: call["function"][key] for key in ("name", "arguments")}
    return f"<tool_call>\n{json.dumps(body, ensure_ascii=False, default=str)}\n</tool_call>"
