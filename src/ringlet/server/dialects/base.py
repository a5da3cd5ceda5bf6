"""What a dialect must say, and the walk through a growing reply that all of them share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ringlet.llm.generation import Generation
from ringlet.server.dialects.errors import HttpError, openai_error
from ringlet.server.dialects.request import GenerationRequest, Json, ReasoningFormat, RequestBody
from ringlet.text import Block, Tokenizer

Event = Json | str


@dataclass
class Choice:
    """A reply, and how much of it has been streamed."""

    index: int
    generation: Generation
    block: int = 0
    pieces: int = -1  # of that block; -1 before it is opened
    logprobs: int = 0


class Dialect(ABC):
    """One request. Streamed and whole answers are made from the same blocks, so they agree."""

    body_model: ClassVar[type[RequestBody]]
    body: RequestBody

    def __init__(self, body: Json, model: str) -> None:
        self.body, self.model = self.body_model.model_validate(body), model
        self.numbered_events = 0  # so far, in a dialect that numbers them
        self.streams, self.id, self.created = bool(self.body.stream), secrets.token_hex(12), int(time.time())

    def begin(
        self, generations: Sequence[Generation], tokenizer: Tokenizer, reasoning_format: ReasoningFormat
    ) -> None:
        self.tokenizer, self.reasoning_format = tokenizer, reasoning_format
        self.choices = [Choice(index, generation) for index, generation in enumerate(generations)]
        self.first = generations[0]

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...

    @abstractmethod
    def full_response(self) -> Json: ...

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

    def error_event(self, error: HttpError) -> Event:
        return openai_error(error)

    def new_events(self) -> Iterator[Event]:
        """The engine's thread writes meanwhile, so whether a block is complete is read before its pieces."""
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
