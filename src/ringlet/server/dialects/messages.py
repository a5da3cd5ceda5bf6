"""Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from ringlet.server.dialects.base import Choice, Dialect, Event
from ringlet.server.dialects.errors import HttpError, anthropic_error
from ringlet.server.dialects.request import (
    Content,
    ContentPart,
    GenerationRequest,
    Integer,
    Items,
    Json,
    RequestBody,
    StrictModel,
    flattened,
    function_call,
    function_tool,
    named_choice,
    with_pictures,
)
from ringlet.server.dialects.unused_fields import log_left_out
from ringlet.text import Block

# Claude Code opens its system prompt with a line that changes on every request, and would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_NOT_TEXT = ("thinking", "redacted_thinking", "tool_use", "tool_result")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Part(ContentPart):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool | None = None


class Message(StrictModel):
    role: str
    content: str | Items[Part]

    def to_template(self) -> Iterator[Json]:
        """Yield OpenAI-style messages for the template, with a separate one for each tool result."""
        parts = [Part(text=self.content)] if isinstance(self.content, str) else self.content
        results = [part for part in parts if part.type == "tool_result"]
        for result in results:
            given = result.content
            content = (
                json.dumps(given, ensure_ascii=False)
                if isinstance(given, dict)
                else with_pictures(given, "\n")
            )
            if result.is_error:
                content = (
                    f"Error: {content}"
                    if isinstance(content, str)
                    else [{"type": "text", "text": "Error: "}, *content]
                )
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if len(results) < len(parts) or not results:
            yield {
                "role": self.role,
                "content": with_pictures([part for part in parts if part.type not in _NOT_TEXT], "\n"),
                "reasoning_content": "".join(part.thinking or "" for part in parts) or None,
                "tool_calls": [function_call(p.id, p.name, p.input) for p in parts if p.type == "tool_use"],
            }


class Tool(StrictModel):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None  # a hosted tool has none


class ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(StrictModel):
    type: str
    budget_tokens: Integer | None = None


class OutputConfig(StrictModel):
    effort: str | None = None
    format: Json | None = None


class MessagesBody(RequestBody):
    messages: Items[Message]
    system: Content = None
    stop_sequences: Items[str] | None = None
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Json | None = None  # the older place of output_config.format


class Messages(Dialect):
    body_model = MessagesBody
    body: MessagesBody

    def to_request(self) -> GenerationRequest:
        body = self.body
        system = _BILLING_LINE.sub("", flattened(body.system, "\n"))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [turn for message in body.messages for turn in message.to_template()]
        choice, output = body.tool_choice or ToolChoice(), body.output_config or OutputConfig()
        tools = [tool for tool in body.tools or [] if tool.input_schema is not None]
        log_left_out("hosted tool", [tool.name for tool in body.tools or [] if tool.input_schema is None])
        chat = body.chat_options(
            tools=[function_tool(tool.name, tool.description, tool.input_schema) for tool in tools],
            tool_choice=_CHOICES.get(choice.type, named_choice(choice.name)),
            parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
            thinking=body.thinking and body.thinking.type != "disabled",
            reasoning_budget=body.thinking and body.thinking.budget_tokens,
            reasoning_effort=output.effort,
            response_format=output.format or body.output_format,
        )
        options = body.options(stop=body.stop_sequences)
        return GenerationRequest(options, messages, chat, continue_final_message=True)

    def full_response(self) -> Json:
        content = [_content(block, block.text) for block in self.first.blocks]
        return self._message(content) | self._stop_fields()

    def stream_start(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self._message([])}

    def block_start(self, choice: Choice, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_start", "index": choice.block, "content_block": _content(block, "")}

    def block_delta(self, choice: Choice, block: Block, text: str) -> Iterator[Event]:
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": choice.block, "delta": {"type": kind, field: text}}

    def block_stop(self, choice: Choice, block: Block) -> Iterator[Event]:
        yield {"type": "content_block_stop", "index": choice.block}

    def stream_end(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def keep_alive(self) -> Iterator[Event]:
        yield {"type": "ping"}

    def error_event(self, error: HttpError) -> Event:
        return anthropic_error(error)

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop_fields(self) -> Json:
        stop, reason = self.first.text.writer.stops.matched, _STOP_REASONS[self.first.reply().finish_reason]
        return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Return `usage`. In this API, `input_tokens` excludes cached tokens."""
        cached = self.first.cached_tokens
        return {
            "input_tokens": self.first.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.first.tokens),
        }


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": text, "signature": ""}
    call: Json = {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": {}}
    with suppress(ValueError, RecursionError):  # a call that was cut short has no input
        call["input"] = json.loads(text)
    return call
