"""Normalizes and repairs chat histories so that templates accept them.

A client resends its history on every turn, so one rejected message would end the whole conversation.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ringlet.errors import InputError
from ringlet.text.chat import Message, checked_messages, text_of

Turn = dict[str, Any]


def normalized(messages: Sequence[Message], *, late_system: Callable[[], bool]) -> list[Turn]:
    """Merge leading system messages. Later ones stay in place, which keeps the cached prefix valid.

    Unless `late_system` says that the template keeps them, those later ones become user messages.
    """
    turns: list[Turn] = []
    for message in checked_messages(messages):
        turn = {key: value for key, value in message.items() if value is not None}
        turn["content"] = text_of(turn.get("content", ""))
        turn["role"] = {"developer": "system", "function": "tool"}.get(turn["role"], turn["role"])
        if calls := turn.pop("tool_calls", None):
            turn["tool_calls"] = [
                *map(_with_parsed_arguments, calls if isinstance(calls, Sequence) else [calls])
            ]
        if turn["role"] == "system" and turns:
            if [earlier["role"] for earlier in turns] == ["system"]:
                turns[0]["content"] += f"\n\n{turn['content']}"
                continue
            turn["role"] = "system" if late_system() else "user"
        turns.append(turn)
    return turns


def repaired_histories(turns: Sequence[Turn]) -> Iterator[list[Turn]]:
    """Yield repaired versions of a history that the template rejected, in the order to try them."""
    yield alternating(turns, system=True)
    yield alternating(turns, system=False)
    yield without_orphans(turns)


def with_short_ids(turns: Sequence[Turn], length: int) -> list[Turn]:
    """Give calls and their results ids of one length. Those without an id are paired by their order."""

    def short(given: object, place: tuple[int, int]) -> str:
        if isinstance(given, str) and len(given) == length and given.isalnum():
            return given
        return hashlib.sha256(ascii(given or place).encode()).hexdigest()[:length]

    renamed, caller, ids = [], -1, list[str]()
    for index, turn in enumerate(turns):
        if calls := turn.get("tool_calls"):
            caller, ids = index, [short(call.get("id"), (index, i)) for i, call in enumerate(calls)]
            turn = turn | {"tool_calls": [call | {"id": x} for call, x in zip(calls, ids, strict=True)]}
        elif turn["role"] == "tool":
            in_order = ids[index - caller - 1 :][:1] or [""]
            turn = turn | {"tool_call_id": short(turn.get("tool_call_id") or in_order[0], (index, 0))}
        renamed.append(turn)
    return renamed


def with_thinking_and_text_joined(turns: Sequence[Turn], *, always: bool = False) -> list[Turn]:
    """Move the text beside a call into its reasoning: if it has any, or `always`."""
    joined = []
    for turn in turns:
        thought = turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking")
        thought = thought or ("" if always else None)
        if "tool_calls" in turn and turn["content"] and isinstance(thought, str):
            both = f"{thought}\n\n{turn['content']}".strip()
            turn = turn | {"content": "", "reasoning_content": both, "thinking": both}
        joined.append(turn)
    return joined


def without_orphans(turns: Sequence[Turn]) -> list[Turn]:
    """Turn each tool result whose call was truncated from the history into a user message."""
    mended, called = list[Turn](), False
    for turn in turns:
        if turn["role"] != "tool":
            called = "tool_calls" in turn
        orphan = turn["role"] == "tool" and not called
        mended.append({"role": "user", "content": result_text(turn)} if orphan else turn)
    return mended


def result_text(turn: Turn) -> str:
    return f"<tool_response>\n{turn['content']}\n</tool_response>"


def alternating(turns: Sequence[Turn], *, system: bool) -> list[Turn]:
    """Merge and pad turns so that the user speaks first and no role speaks twice in a row."""
    joined: list[Turn] = []
    for turn in turns:
        role = "user" if turn["role"] == "system" and (joined or not system) else turn["role"]
        last = joined[-1] if joined else {"role": "system"}
        if last["role"] == "system" and role not in ("system", "user"):
            joined.append({"role": "user", "content": ""})
        if joined and last["role"] == role != "tool" and "tool_calls" not in last:
            joined[-1] = last | turn | {"role": role, "content": f"{last['content']}\n\n{turn['content']}"}
        else:
            joined.append(turn | {"role": role})
    return joined + [{"role": "user", "content": ""}] * (joined[-1]["role"] == "system")


def one_call_each(turns: Sequence[Turn]) -> list[Turn]:
    """Split parallel tool calls into one message each, placed just before the call's result."""
    spread, later = list[Turn](), list[Any]()
    for turn in turns:
        if turn["role"] == "tool" and later and spread[-1]["role"] == "tool":
            spread.append({"role": "assistant", "content": "", "tool_calls": [later.pop(0)]})
        elif turn["role"] != "tool":
            later = turn.get("tool_calls", [])[1:]
        spread.append(turn | {"tool_calls": turn["tool_calls"][:1]} if "tool_calls" in turn else turn)
    return spread


def _with_parsed_arguments(call: Any) -> Any:
    """Parse a call's JSON arguments into a mapping, as templates expect. Invalid JSON is wrapped as text."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputError('Write each of tool_calls as {"function": {"name": ..., "arguments": ...}}.')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
            json.dumps(arguments, ensure_ascii=False).encode()  # raises on a lone surrogate
        except (ValueError, RecursionError):
            arguments = function["arguments"]
    parsed = arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
    return {**call, "type": call.get("type") or "function", "function": {**function, "arguments": parsed}}
