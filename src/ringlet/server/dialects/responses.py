"""OpenAI's Responses API. Nothing is stored, so each request must carry its whole history."""

import json
from collections.abc import Iterator
from typing import Any

from ringlet.errors import InputError
from ringlet.server.dialects.base import Choice, Dialect, Event
from ringlet.server.dialects.errors import HttpError
from ringlet.server.dialects.request import (
    Content,
    GenerationRequest,
    Json,
    RequestBody,
    StrictModel,
    flattened,
    function_call,
    function_tool,
    named_choice,
)
from ringlet.text import Block


class Item(StrictModel):
    type: str = "message"
    role: str = "user"
    content: Content = None
    summary: Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Content | Json = None


class Tool(StrictModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    tools: "list[Tool] | None" = None  # the members, if this is a namespace


class ToolChoice(StrictModel):
    name: str | None = None
    namespace: str | None = None


class Reasoning(StrictModel):
    effort: str | None = None


class Text(StrictModel):
    format: Json | None = None


class ResponsesBody(RequestBody):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    tools: list[Tool] | None = None
    tool_choice: str | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None


class Responses(Dialect):
    body_model = ResponsesBody
    body: ResponsesBody

    def to_request(self) -> GenerationRequest:
        body = self.body
        if body.previous_response_id:
            raise InputError("No response is stored; leave out previous_response_id and send the history.")
        messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
        for item in [Item(content=body.input)] if isinstance(body.input, str) else body.input:
            _add(item, messages)
        self._functions = {
            _flat_name(namespace, tool.name): (namespace, tool)
            for outer in body.tools or []
            for namespace, tool in (
                [(outer.name, t) for t in outer.tools] if outer.tools else [(None, outer)]
            )
            if tool.type == "function"
        }
        choice = body.tool_choice
        chat = body.chat_options(
            tools=[
                function_tool(name, t.description, t.parameters) for name, (_, t) in self._functions.items()
            ],
            tool_choice=named_choice(_flat_name(choice.namespace, choice.name))
            if isinstance(choice, ToolChoice)
            else choice,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning and body.reasoning.effort,
            response_format=body.text and body.text.format,
        )
        return GenerationRequest(body.options(body.max_output_tokens), messages, chat)

    def full_response(self) -> Json:
        first, cut = self.first, self.first.finish_reason == "length"
        return self._response("incomplete" if cut else "completed") | {
            "output": [self._item(block) for block in first.blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": first.prompt_tokens,
                "input_tokens_details": {"cached_tokens": first.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": len(first.tokens),
                "output_tokens_details": {"reasoning_tokens": first.thinking_tokens},
                "total_tokens": first.prompt_tokens + len(first.tokens),
            },
        }

    def stream_start(self) -> Iterator[Event]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._response("in_progress"))

    def block_start(self, choice: Choice, block: Block) -> Iterator[Event]:
        yield self._event("output_item.added", output_index=choice.block, item=self._item(block, begun=True))
        if block.kind != "call":
            yield self._item_event(choice, block, "content_part.added", part=_part(block, ""))

    def block_delta(self, choice: Choice, block: Block, text: str) -> Iterator[Event]:
        yield self._item_event(choice, block, f"{_STREAMS[block.kind]}.delta", delta=text, logprobs=[])

    def block_stop(self, choice: Choice, block: Block) -> Iterator[Event]:
        done = f"{_STREAMS[block.kind]}.done"
        if block.kind == "call":
            yield self._item_event(choice, block, done, name=self._names(block)["name"], arguments=block.text)
        else:
            yield self._item_event(choice, block, done, text=block.text, logprobs=[])
            yield self._item_event(choice, block, "content_part.done", part=_part(block, block.text))
        yield self._event("output_item.done", output_index=choice.block, item=self._item(block))

    def stream_end(self) -> Iterator[Event]:
        response = self.full_response()
        yield self._event(response["status"], response=response)

    def error_event(self, error: HttpError) -> Event:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [],
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }

    def _item(self, block: Block, begun: bool = False) -> Json:
        cut = self.first.finish_reason == "length" and block is self.first.blocks[-1]
        item = {"id": block.id, "status": "in_progress" if begun else "incomplete" if cut else "completed"}
        if block.kind == "call":
            call = {"call_id": f"call_{block.id}", "arguments": "" if begun else block.text}
            return item | {"type": "function_call"} | call | self._names(block)
        content = [] if begun else [_part(block, block.text)]
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _names(self, call: Block) -> Json:
        namespace, tool = self._functions.get(call.name, (None, None))
        return {"namespace": namespace, "name": tool.name} if namespace and tool else {"name": call.name}

    def _event(self, name: str, /, **fields: object) -> Json:
        self.numbered_events += 1
        return {"type": f"response.{name}", "sequence_number": self.numbered_events - 1, **fields}

    def _item_event(self, choice: Choice, block: Block, name: str, /, **fields: object) -> Json:
        return self._event(name, item_id=block.id, output_index=choice.block, content_index=0, **fields)


_STREAMS = {"text": "output_text", "thinking": "reasoning_text", "call": "function_call_arguments"}


def _part(block: Block, text: str) -> Json:
    return {"type": _STREAMS[block.kind], "text": text, "annotations": []}


def _flat_name(namespace: str | None, name: str | None) -> str:
    return "__".join(filter(None, [namespace, name]))


def _add(item: Item, messages: list[Json]) -> None:
    """Append an input item, merging consecutive assistant items. Items of hosted tools are skipped."""

    def turn() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    match item.type:
        case "message" if item.role == "assistant":
            turn()["content"] += flattened(item.content)
        case "message":
            messages.append({"role": item.role, "content": flattened(item.content, "\n")})
        case "reasoning":
            turn()["reasoning_content"] = flattened(item.content or item.summary)
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.input is None else {"input": item.input}
            name = _flat_name(item.namespace, item.name)
            turn()["tool_calls"].append(function_call(item.call_id, name, arguments))
        case "function_call_output" | "custom_tool_call_output":
            output = (
                json.dumps(item.output) if isinstance(item.output, dict) else flattened(item.output, "\n")
            )
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
