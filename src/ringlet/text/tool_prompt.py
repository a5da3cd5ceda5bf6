"""Adds tool calling to templates that lack it, by describing the Hermes format in plain messages."""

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
    if not tools:
        return plain
    prompt = _TOOL_PROMPT.format("\n".join(json.dumps(t["function"], ensure_ascii=False) for t in tools))
    own = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, prompt])}, *plain]


def _call_text(call: dict[str, Any]) -> str:
    body = {key: call["function"][key] for key in ("name", "arguments")}
    return f"<tool_call>\n{json.dumps(body, ensure_ascii=False, default=str)}\n</tool_call>"
