"""Ollama's /api/chat and /api/generate. A stream is one JSON object to a line."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from ringlet.errors import InputError
from ringlet.server.dialects.base import Choice, Dialect, Event
from ringlet.server.dialects.errors import HttpError, ollama_error
from ringlet.server.dialects.ollama_body import (
    ChatBody,
    GenerateBody,
    OllamaBody,
    content_of,
    with_options_inlined,
)
from ringlet.server.dialects.request import GenerationRequest, Infill, Json
from ringlet.text import Block


class OllamaDialect(Dialect):
    stream_type = "application/x-ndjson"
    body: OllamaBody

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(with_options_inlined(body), model)

    @abstractmethod
    def fields(self, text: str, thinking: str, calls: list[Json]) -> Json: ...

    def encode(self, events: Iterable[Event]) -> str:
        return "".join(json.dumps(event) + "\n" for event in events)

    def done_without_reply(self, reason: str) -> Json:
        return self._line() | {"done": True, "done_reason": reason}

    def full_response(self) -> Json:
        reply, choice = self.first.reply(), self.choices[0]
        line = self._line(reply.text, reply.reasoning, self._calls(choice, choice.generation.blocks))
        return line | self._logprobs(choice) | self._totals()

    def block_delta(self, choice: Choice, block: Block, text: str) -> Iterator[Event]:
        if block.kind != "call":
            line = self._line(text) if block.kind == "text" else self._line(thinking=text)
            yield line | self._logprobs(choice)

    def block_stop(self, choice: Choice, block: Block) -> Iterator[Event]:
        if calls := self._calls(choice, [block]):
            yield self._line(calls=calls)

    def stream_end(self) -> Iterator[Event]:
        yield self._line() | self._logprobs(self.choices[0]) | self._totals()

    def keep_alive(self) -> Iterator[Event]:
        yield self._line()  # Clients parse every line, so a comment would not do.

    def error_event(self, error: HttpError) -> Event:
        return ollama_error(error)

    def _request(self, **fields: object) -> GenerationRequest:
        body = self.body
        limit = None if body.num_predict is None or body.num_predict <= 0 else body.num_predict
        return GenerationRequest(
            body.options(limit),
            logprobs=body.logprobs,
            truncate=body.truncate,
            needs_thinking=bool(body.think),
            **fields,  # type: ignore[arg-type]
        )

    def _line(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        envelope = {"model": self.body.model or self.model, "created_at": datetime.now(UTC).isoformat()}
        return envelope | self.fields(text, thinking, [*calls]) | {"done": False}

    def _calls(self, choice: Choice, blocks: Sequence[Block]) -> list[Json]:
        """A call that the token limit cut is left out, since its arguments are no object."""
        calls = []
        for index, block in enumerate(each for each in choice.generation.blocks if each.kind == "call"):
            if any(block is each for each in blocks):
                with suppress(ValueError, RecursionError):
                    function = {"index": index, "name": block.name, "arguments": json.loads(block.text)}
                    calls.append({"id": f"call_{block.id}", "function": function})
        return calls

    def _logprobs(self, choice: Choice) -> Json:
        return (
            {"logprobs": self.new_token_logprobs(choice, self.body.top_logprobs)}
            if self.body.logprobs
            else {}
        )

    def _totals(self) -> Json:
        first = self.first
        prefill, decode = round(1e9 * first.prefill_seconds), round(1e9 * first.decode_seconds)
        return {
            "done": True,
            "done_reason": "length" if first.finish_reason == "length" else "stop",
            "total_duration": prefill + decode,
            "prompt_eval_count": first.prompt_tokens,
            "prompt_eval_duration": prefill,
            "eval_count": len(first.tokens),
            "eval_duration": decode,
        }


class OllamaChat(OllamaDialect):
    body_model = ChatBody
    body: ChatBody

    def immediate_response(self) -> Json | None:
        return None if self.body.messages else self.done_without_reply("load")

    def to_request(self) -> GenerationRequest:
        chat = self.body.own_chat_options(tools=self.body.tools)
        return self._request(messages=self.body.turns(), chat=chat, continue_final_message=True)

    def fields(self, text: str, thinking: str, calls: list[Json]) -> Json:
        optional = {name: value for name, value in [("thinking", thinking), ("tool_calls", calls)] if value}
        return {"message": {"role": "assistant", "content": text, **optional}}


class OllamaGenerate(OllamaDialect):
    body_model = GenerateBody
    body: GenerateBody

    def immediate_response(self) -> Json | None:
        return (
            None
            if self.body.prompt or self.body.suffix or self.body.images
            else self.done_without_reply("load")
        )

    def to_request(self) -> GenerationRequest:
        body, chat = self.body, self.body.own_chat_options()
        if body.images and (body.suffix or body.raw or body.template):
            raise InputError("images needs the chat template; leave out raw, suffix and template.")
        if body.context:
            raise InputError("context is not supported; send the history to /api/chat.")
        if body.template not in ("", "{{ .Prompt }}", "{{.Prompt}}"):
            raise InputError("template is not supported; send the whole prompt with raw.")
        if body.suffix:
            return self._request(prompts=[Infill(body.prompt, body.suffix)], chat=chat)
        if body.raw or body.template:
            if body.system:
                raise InputError("A raw prompt takes no system message; write it into the prompt.")
            return self._request(prompts=[body.prompt], chat=chat)
        system = [{"role": "system", "content": body.system}] if body.system else []
        question = {"role": "user", "content": content_of(body.prompt, body.images)}
        return self._request(messages=[*system, question], chat=chat)

    def fields(self, text: str, thinking: str, calls: list[Json]) -> Json:
        return {"response": text} | ({"thinking": thinking} if thinking else {})
