"""OpenAI's Chat Completions API."""

from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import Field

from ringlet.engine import MAX_LOGPROBS
from ringlet.llm.generation import as_tool_call
from ringlet.server.dialects.base import Choice, Event
from ringlet.server.dialects.choices import ChoicesBody, ChoicesDialect
from ringlet.server.dialects.request import (
    Content,
    GenerationRequest,
    Integer,
    Items,
    Json,
    StrictModel,
    function_call,
    with_pictures,
)
from ringlet.server.dialects.unused_fields import log_left_out
from ringlet.text import Block

_THINK, _END_THINK = "<think>\n", "\n</think>\n\n"  # wrap reasoning inside `content`, for every model


class Function(StrictModel):
    name: str
    arguments: str | Json | None = None


class Call(StrictModel):
    id: str | None = None
    function: Function


class Message(StrictModel):
    role: str
    content: Content = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[Call] | None = None
    tool_call_id: str | None = None
    images: Any = None  # Ollama's form of pictures, which is only logged

    def to_template(self) -> Json:
        log_left_out("message field", ["images"] if self.images else [])
        calls = [function_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or []]
        return dict(self) | {"content": with_pictures(self.content), "tool_calls": calls, "images": None}


class ChatBody(ChoicesBody):
    messages: Items[Message]
    max_completion_tokens: Integer | None = None
    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Integer | None = Field(None, ge=0, le=MAX_LOGPROBS)


class Chat(ChoicesDialect):
    body_model = ChatBody
    body: ChatBody
    id_prefix, response_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    empty_fields: ClassVar[Json] = {"delta": {}}

    def to_request(self) -> GenerationRequest:
        body = self.body
        kinds = (tool.get("type", "function") for tool in body.tools or [])
        log_left_out("tool of type", [str(kind) for kind in kinds if kind != "function"])
        variables = body.chat_template_kwargs or {}
        if body.add_generation_prompt is False and not body.continue_final_message:
            variables = variables | {"add_generation_prompt": False}
        continues = body.continue_final_message
        return GenerationRequest(
            body.options(body.max_completion_tokens),
            [message.to_template() for message in body.messages],
            body.chat_options(
                tools=body.tools,
                tool_choice=body.tool_choice,
                parallel_tool_calls=body.parallel_tool_calls,
                chat_template_kwargs=variables,
            ),
            continue_final_message=body.add_generation_prompt is None if continues is None else continues,
            n=body.n or 1,
            logprobs=bool(body.logprobs),
        )

    def full_choice(self, choice: Choice) -> Json:
        reply = choice.generation.reply()
        content = "".join(map(self._as_content, choice.generation.blocks))
        message: Json = {"role": "assistant", "content": content}
        if reply.reasoning and self.reasoning_format != "none":
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message |= {"content": content or None, "tool_calls": reply.tool_calls}
        return {"message": message, "logprobs": self._logprobs(choice)}

    def stream_start(self) -> Iterator[Event]:
        for choice in self.choices:
            yield self.chunk(choice, {"delta": {"role": "assistant", "content": ""}})

    def block_start(self, choice: Choice, block: Block) -> Iterator[Event]:
        if block.kind == "call":
            yield self.chunk(choice, {"delta": _call_delta(choice, as_tool_call(block, ""))})
        elif self._is_tagged(block):
            yield self.chunk(choice, {"delta": {"content": _THINK}})

    def block_delta(self, choice: Choice, block: Block, text: str) -> Iterator[Event]:
        if block.kind == "call":
            delta = _call_delta(choice, {"function": {"arguments": text}})
        else:
            delta = {"content": text} if block.kind == "text" or self._is_tagged(block) else {}
            if block.kind == "thinking" and self.reasoning_format != "none":
                delta["reasoning_content"] = text
        yield self.chunk(choice, {"delta": delta, "logprobs": self._logprobs(choice)})

    def block_stop(self, choice: Choice, block: Block) -> Iterator[Event]:
        if self._is_tagged(block):
            yield self.chunk(choice, {"delta": {"content": _END_THINK}})

    def last_fields(self, choice: Choice) -> Json:
        return {"delta": {}, "logprobs": self._logprobs(choice)}

    def _is_tagged(self, block: Block) -> bool:
        return block.kind == "thinking" and self.reasoning_format in ("none", "deepseek-legacy")

    def _as_content(self, block: Block) -> str:
        if self._is_tagged(block):
            return _THINK + block.text + _END_THINK
        return block.text if block.kind == "text" else ""

    def _logprobs(self, choice: Choice) -> Json | None:
        if not self.body.logprobs:
            return None
        return {"content": self.new_token_logprobs(choice, self.body.top_logprobs or 0)}


def _call_delta(choice: Choice, fields: Json) -> Json:
    index = sum(block.kind == "call" for block in choice.generation.blocks[: choice.block])
    return {"tool_calls": [{"index": index, **fields}]}
