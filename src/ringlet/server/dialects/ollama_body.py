"""The bodies of Ollama's /api/chat and /api/generate."""

import math
import re
from typing import Any, Literal

from pydantic import Field

from ringlet.engine import MAX_LOGPROBS
from ringlet.errors import InputError
from ringlet.server.dialects.chat import Call
from ringlet.server.dialects.request import (
    ContentPart,
    Integer,
    Items,
    Json,
    RequestBody,
    StrictModel,
    function_call,
    schema_format,
    with_pictures,
)
from ringlet.text import ChatOptions

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})"
_YEAR = 365 * 86400
_MAX_MATCHED = 128  # calls of one message that a result is searched among


def keep_alive_seconds(value: object) -> float | None:
    """Parse `keep_alive`: seconds, or a Go duration such as "1h30m". A negative one means for ever."""
    match value:
        case None:
            return None
        case int() | float():
            seconds = value
        case str() if len(value) < 99 and re.fullmatch(r"-?[0-9]+", value):
            seconds = int(value)
        case str() if len(value) < 99 and re.fullmatch(f"-?({_SPAN})+", value):
            seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_SPAN, value))
            seconds *= -1 if value.startswith("-") else 1
        case _:
            raise InputError('keep_alive is not a duration; give seconds, or a text such as "5m".')
    return seconds if 0 <= seconds < _YEAR else math.inf


def with_options_inlined(body: Json) -> Json:
    """Move Ollama's `options` up among the fields, where llama-server has them under the same names."""
    if not isinstance(options := body.get("options") or {}, dict):
        raise InputError("options must be an object.")
    fields = {name: value for name, value in (options | body).items() if value is not None}
    return {"stream": True} | {name: value for name, value in fields.items() if name != "options"}


class OllamaBody(RequestBody):
    model: str | None = None
    format: Literal["json", ""] | Json | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    num_predict: Integer | None = None
    keep_alive: Any = None  # The router reads it.
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_LOGPROBS)

    def own_chat_options(self, **more: Any) -> ChatOptions:
        schema = {"type": "object"} if self.format == "json" else self.format
        return self.chat_options(
            response_format=schema_format(schema) if schema else None,
            thinking=None if self.think is None else bool(self.think),
            reasoning_effort=self.think if isinstance(self.think, str) else None,
            **more,
        )


def content_of(text: str | None, images: list[str] | None) -> str | list[Json]:
    """Put the pictures before the text, as Ollama does."""
    pictures = (ContentPart(type="image_url", image_url=data) for data in images or ())
    return with_pictures([*pictures, ContentPart(text=text or "")])


class Message(StrictModel):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: Items[str] | None = None
    tool_calls: Items[Call] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class ChatBody(OllamaBody):
    messages: Items[Message] = Field(default_factory=list)
    tools: Items[Json] | None = None

    def turns(self) -> list[Json]:
        """Give each call an id, and each result that of its call: by id, else by name, else in order."""
        turns, unanswered = list[Json](), dict[str, str]()
        for index, message in enumerate(self.messages):
            turn: Json = {
                "role": message.role.lower(),
                "content": content_of(message.content, message.images),
            }
            turn["reasoning_content"] = message.thinking or None
            if message.tool_calls:
                turn["tool_calls"] = calls = [
                    function_call(c.id or f"c{index:05}{at:03}", c.function.name, c.function.arguments)
                    for at, c in enumerate(message.tool_calls)
                ]
                unanswered = {call["id"]: call["function"]["name"] for call in calls[:_MAX_MATCHED]}
            if turn["role"] == "tool":
                named = (id for id, name in unanswered.items() if message.tool_name in (None, "", name))
                turn["tool_call_id"] = id = message.tool_call_id or next(named, "")
                turn["name"] = unanswered.pop(id, message.tool_name)
            turns.append(turn)
        return turns


class GenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: Items[str] | None = None
    template: str = ""
    context: list[Any] | None = None
