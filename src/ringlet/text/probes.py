"""Small chats whose every text is a marker, to see what a template makes of each."""

import re
from typing import Any

CALLED = "probe_called"  # the tool of an earlier call; it is not listed, so that only the call shows its name
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
_ID = "probe0000"  # Mistral's templates insist on nine characters
_CALL = {
    "id": _ID,
    "type": "function",
    "function": {"name": CALLED, "arguments": {"probe_key": "probe_value"}},
}
_FIELDS: dict[str, dict[str, Any]] = {
    "call": {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    "tool": {"name": CALLED, "tool_call_id": _ID},
}


def marker(index: int) -> str:
    return f"probe{index}text"


def markers_in(text: str) -> set[int]:
    return set(map(int, re.findall(r"probe([0-9]{1,9})text", text, re.IGNORECASE)))


def probe(*roles: str) -> list[dict[str, Any]]:
    """Return a turn for each role. The role "call" is an assistant that calls a tool."""
    return [{"role": role, "content": marker(i)} | _FIELDS.get(role, {}) for i, role in enumerate(roles)]
