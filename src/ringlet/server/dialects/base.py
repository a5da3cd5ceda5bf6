"""`Dialect`, the base class of the HTTP APIs, and the streaming logic that they share."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ringlet.engine import Logprob
from ringlet.llm.generation import Generation
from ringlet.server.dialects.errors import HttpError, openai_error
from ringlet.server.dialects.request import GenerationRequest, Json, ReasoningFormat, RequestBody
from ringlet.server.dialects.response_store import ResponseStore
from ringlet.server.dialects.unused_fields import check_unused
from ringlet.text import Block, Tokenizer

Event = Json | str


def format_sse(events: Iterable[Event]) -> str:
    """Format events as server-sent events (SSE). An event's `type`, if any, becomes its SSE name."""
    return "".join(
        f"data: {event}\n\n"
        if isinstance(event, str)
        else f"event: {event.get('type')}\n" * ("type" in event) + f"data: {json.dumps(event)}\n\n"
        for event in events
    )


@dataclass
class Choice:
    """One reply, and the position up to which it has been streamed."""

    index: int
    generation: Generation
    block: int = 0
    pieces: int = -1  # pieces sent of that block; -1 before its start event
    logprobs: int = 0
    processed: int = 0  # prompt tokens reported as read


class Dialect(ABC):
    """Parses one request and formats its response. Streamed and full responses come from the same blocks."""

    body_model: ClassVar[type[RequestBody]]
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    body: RequestBody
    store: ResponseStore | None = None  # set by the service that answers, if it keeps responses

    def __init__(self, body: Json, model: str) -> None:
        self.body, self.model = self.body_model.model_validate(body), model
        check_unused(body, self.body_model.model_fields)
        self.numbered_events = 0  # events sent, in a dialect that numbers them
        self.streams, self.id, self.created = bool(self.body.stream), secrets.token_hex(12), int(time.time())

    def begin(
        self, generations: Sequence[Generation], tokenizer: Tokenizer, reasoning_format: ReasoningFormat
    ) -> None:
        self.tokenizer, self.reasoning_format = tokenizer, self.body.reasoning_format or reasoning_format
        self.choices = [Choice(index, generation) for index, generation in enumerate(generations)]
        self.first = generations[0]

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...

    @abstractmethod
    def full_response(self) -> Json | list[Json]: ...

    def immediate_response(self) -> Json | None:
        """Return the answer to a request that asks for no reply."""
        return None

    def encode(self, events: Iterable[Event]) -> str:
        return format_sse(events)

    def stream_start(self) -> Iterable[Event]:
        return ()

    def block_start(self, choice: Choice, block: Block) -> Iterable[Event]:
        return ()

    @abstractmethod
    def block_delta(self, choice: Choice, block: Block, text: str) -> Iterable[Event]: ...

    def block_stop(self, choice: Choice, block: Block) -> Iterable[Event]:
        return ()

    @abstractmethod
    def stream_end(self) -> Iterable[Event]: ...

    def keep_alive(self) -> Iterable[Event]:
        """Return the events for a stream that has been silent. With none, it gets an SSE comment."""
        return ()

    def refusal_events(self, error: HttpError) -> Iterable[Event]:
        """Return the events that refuse a stream before its start. With none, the status does."""
        return ()

    def error_event(self, error: HttpError) -> Event:
        return openai_error(error)

    def new_logprobs(self, choice: Choice) -> list[tuple[int, Logprob]]:
        """Return the tokens not yet reported, with their logprobs, and mark them as reported."""
        start, generation = choice.logprobs, choice.generation
        fresh = list(
            zip(generation.tokens[start:], (generation.request.logprobs or [])[start:], strict=False)
        )
        choice.logprobs += len(fresh)
        return fresh

    def bytes_of(self, token: int) -> bytes:
        """Return a token's bytes, or b"" for an id that the LM head has but the vocabulary lacks."""
        vocabulary = self.tokenizer.vocabulary
        return vocabulary.bytes_of(token) if token < len(vocabulary) else b""

    def new_token_logprobs(self, choice: Choice, top: int, *, ids: bool = False) -> list[Json]:
        """Format `new_logprobs` as OpenAI's chat API does, each with its `top` likeliest alternatives."""

        def entry(token: int, logprob: float) -> Json:
            spelling = self.bytes_of(token)
            fields = {"token": spelling.decode(errors="replace"), "logprob": logprob, "bytes": list(spelling)}
            return fields | {"id": token} if ids else fields

        return [
            entry(token, score.logprob)
            | {"top_logprobs": [entry(*each) for each in score.top_logprobs[:top]]}
            for token, score in self.new_logprobs(choice)
        ]

    def new_events(self) -> Iterator[Event]:
        """Yield the events since the last call. Completion is read before text, since blocks still grow."""
        for choice in self.choices:
            finished, blocks = choice.generation.finish_reason, choice.generation.blocks
            while choice.block < len(blocks):
                block, complete = blocks[choice.block], finished or choice.block + 1 < len(blocks)
                if choice.pieces < 0:
                    choice.pieces = 0
                    yield from self.block_start(choice, block)
                if fresh := block.pieces[choice.pieces :]:
                    choice.pieces += len(fresh)
                    yield from self.block_delta(choice, block, "".join(fresh))
                if not complete:
                    break
                yield from self.block_stop(choice, block)
                choice.block, choice.pieces = choice.block + 1, -1
