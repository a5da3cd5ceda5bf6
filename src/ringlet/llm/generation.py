"""One reply, while it is being written and when it is done."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ringlet.engine import Request
from ringlet.llm.options import Settings
from ringlet.text import Block, ReplyText

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Reply:
    """What the model wrote."""

    text: str
    """Without control tokens, and cut before a stop string."""
    tokens: list[int]
    """The ids drawn, without the end token. Those that spell a stop string are included."""
    finish_reason: FinishReason
    """"stop" at an end token or a stop string; "length" at `max_tokens` or the end of the context."""


class Task(NamedTuple):
    """All that it takes to start one reply."""

    prompt: Sequence[int]
    settings: Settings
    scores: bool = False
    prompt_scores: bool = False


@dataclass(eq=False)
class Generation:
    request: Request
    text: ReplyText
    max_tokens: int | None
    blocks: list[Block] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None  # what ended this reply alone
    abandoned: bool = False
    prefill_seconds: float = 0.0  # up to the first token
    decode_seconds: float = 0.0  # from the first token to the last

    @property
    def prompt_tokens(self) -> int:
        return self.request.prompt_length

    @property
    def cached_tokens(self) -> int:
        return self.request.reused or 0

    def catch_up(self, seconds: float) -> None:
        """Takes in what a step of the engine, which lasted `seconds`, added to the request."""
        fresh = self.request.tokens[len(self.tokens) : self.max_tokens]
        if not self.tokens:
            self.prefill_seconds += 0 if self.request.reused is None else seconds  # not while it waits
        elif fresh or not self.request.finish_reason:
            self.decode_seconds += seconds
        for token in fresh:
            self.tokens.append(token)
            self._append(self.text.add(token))
            if self.text.stopped:
                self.finish_reason = "stop"
                return
        if self.request.finish_reason:
            self._append(self.text.finish())
            self.finish_reason = "stop" if self.request.finish_reason == "stop" else "length"

    def reply(self) -> Reply:
        assert self.finish_reason is not None
        return Reply("".join(self.pieces), self.tokens, self.finish_reason)

    def _append(self, piece: str) -> None:
        if piece:
            if not self.blocks:
                self.blocks.append(Block("text", self.pieces))
            self.pieces.append(piece)
