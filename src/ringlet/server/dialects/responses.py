"""OpenAI's Responses API."""

import json
from collections.abc import Iterator
from contextlib import suppress

from ringlet.errors import InputError
from ringlet.server.dialects.base import Choice, Dialect, Event
from ringlet.server.dialects.errors import HttpError, openai_error
from ringlet.server.dialects.request import GenerationRequest, Json, named_choice
from ringlet.server.dialects.responses_body import Item, ResponsesBody, ToolChoice, flat_name
from ringlet.text import Block

_STREAMS = {"text": "output_text", "thinking": "reasoning_text", "call": "function_call_arguments"}


class Responses(Dialect):
    body_model = ResponsesBody
    body: ResponsesBody

    def to_request(self) -> GenerationRequest:
        body = self.body
        if body.previous_response_id:
            if not self.store:
                raise InputError(
                    "previous_response_id does not work with --replicas; send the whole history."
                )
            body.input = [*map(Item.model_validate, self.store.get(body.previous_response_id)), *body.items]
        self._tools = {flat_name(space, tool.name): (space, tool) for space, tool in body.callable_tools()}
        choice = body.tool_choice
        chat = body.chat_options(
            tools=[tool.as_function(name) for name, (_, tool) in self._tools.items()],
            tool_choice=named_choice(flat_name(choice.namespace, choice.name))
            if isinstance(choice, ToolChoice)
            else choice,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning and body.reasoning.effort,
            response_format=body.text and body.text.format,
        )
        return GenerationRequest(body.options(body.max_output_tokens), body.messages(), chat)

    def full_response(self) -> Json:
        first, cut = self.first, self.first.finish_reason == "length"
        output = [self._item(block) for block in first.blocks]
        if self.store and self._is_stored:
            history = [item.model_dump(exclude_defaults=True) for item in self.body.items]
            self.store.put(f"resp_{self.id}", history + output)
        return self._response("incomplete" if cut else "completed") | {
            "output": output,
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
        if not self._is_custom(block):  # A custom call's text is known once its JSON is whole.
            yield self._item_event(choice, block, f"{_STREAMS[block.kind]}.delta", delta=text, logprobs=[])

    def block_stop(self, choice: Choice, block: Block) -> Iterator[Event]:
        done = f"{_STREAMS[block.kind]}.done"
        if self._is_custom(block):
            yield self._item_event(choice, block, "custom_tool_call_input.delta", delta=_input(block))
            yield self._item_event(choice, block, "custom_tool_call_input.done", input=_input(block))
        elif block.kind == "call":
            yield self._item_event(choice, block, done, name=self._names(block)["name"], arguments=block.text)
        else:
            yield self._item_event(choice, block, done, text=block.text, logprobs=[])
            yield self._item_event(choice, block, "content_part.done", part=_part(block, block.text))
        yield self._event("output_item.done", output_index=choice.block, item=self._item(block))

    def stream_end(self) -> Iterator[Event]:
        response = self.full_response()
        yield self._event(response["status"], response=response)

    def keep_alive(self) -> Iterator[Event]:
        """Codex's idle timer counts only events, not comments."""
        yield self._event("in_progress", response=self._response("in_progress"))

    def refusal_events(self, error: HttpError) -> Iterator[Event]:
        """Codex recognizes a full context only by the code in a `response.failed` event."""
        if error.overflow:
            yield from self.stream_start()
            yield self.error_event(error)

    def error_event(self, error: HttpError) -> Event:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        if error.overflow:
            cause = {key: openai_error(error)["error"][key] for key in cause}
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
            "previous_response_id": self.body.previous_response_id,
            "store": self._is_stored,
        }

    @property
    def _is_stored(self) -> bool:
        return self.store is not None and self.body.store is not False

    def _item(self, block: Block, begun: bool = False) -> Json:
        cut = self.first.finish_reason == "length" and block is self.first.blocks[-1]
        item = {"id": block.id, "status": "in_progress" if begun else "incomplete" if cut else "completed"}
        if block.kind == "call":
            call = {"type": "function_call", "arguments": "" if begun else block.text}
            if self._is_custom(block):
                call = {"type": "custom_tool_call", "input": "" if begun else _input(block)}
            return item | call | {"call_id": f"call_{block.id}"} | self._names(block)
        content = [] if begun else [_part(block, block.text)]
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._tools and self._tools[block.name][1].type == "custom"

    def _names(self, call: Block) -> Json:
        namespace, tool = self._tools.get(call.name, (None, None))
        return {"namespace": namespace, "name": tool.name} if namespace and tool else {"name": call.name}

    def _event(self, name: str, /, **fields: object) -> Json:
        self.numbered_events += 1
        return {"type": f"response.{name}", "sequence_number": self.numbered_events - 1, **fields}

    def _item_event(self, choice: Choice, block: Block, name: str, /, **fields: object) -> Json:
        return self._event(name, item_id=block.id, output_index=choice.block, content_index=0, **fields)


def _part(block: Block, text: str) -> Json:
    return {"type": _STREAMS[block.kind], "text": text, "annotations": []}


def _input(call: Block) -> str:
    with suppress(ValueError, RecursionError, KeyError, TypeError):  # A call that was cut short has none.
        return str(json.loads(call.text)["input"])
    return ""
