"""One reply, while it is being written and when it is done."""

from dataclasses import dataclass, field
from typing import Literal

from ringlet.engine import Request
from ringlet.text import ReplyText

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


@dataclass(eq=False)
class Generation:
    request: Request
    text: ReplyText
    prompt_tokens: int
    pieces: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    abandoned: bool = False
    prefill_seconds: float = 0.0  # up to the first token
    decode_seconds: float = 0.0  # from the first token to the last

    def catch_up(self, seconds: float) -> None:
        """Takes in what a step of the engine, which lasted `seconds`, added to the request."""
        fresh = self.request.tokens[len(self.tokens) :]
        if not self.tokens:
            self.prefill_seconds += seconds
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
            self.pieces.append(piece)
