"""Tools for a model whose template has none: Hermes's syntax, explained and written as plain messages."""

import json
from collections.abc import Sequence
from typing import Any

from ringlet.text.history import Turn, result_text

_TOOL_PROMPT = """\
You can call these functions:
<tools>
{}
</tools>
To call one, write its name and its arguments in this form. Its result will come in the next message.
<tool_call>
{{"name": "the function", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def with_tool_prompt(turns: Sequence[Turn], tools: Sequence[dict[str, Any]]) -> list[Turn]:
    taught: list[Turn] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        if turn["role"] != "tool":
            text = "\n".join(filter(None, [turn["content"], *map(_call_text, turn.get("tool_calls", []))]))
            taught.append(
                {key: value for key, value in turn.items() if key != "tool_calls"} | {"content": text}
            )
            continue
        result = result_text(turn)
        if before and before["role"] == "tool":
            result = f"{taught.pop()['content']}\n{result}"
        taught.append({"role": "user", "content": result})
    if not tools:
        return taught
    lesson = _TOOL_PROMPT.format(
        "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    )
    own = [taught.pop(0)["content"]] if taught[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, lesson])}, *taught]


def _call_text(call: dict[str, Any]) -> str:
    body = {key: call["function"][key] for key in ("name", "arguments")}
    return f"<tool_call>\n{json.dumps(body, ensure_ascii=False, default=str)}\n</tool_call>"
