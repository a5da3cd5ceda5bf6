"""One sequence: its tokens so far, and how much of it the device holds."""

import random
import secrets
from collections.abc import Collection, Sequence
from typing import Literal

from ringlet.engine.constraint import Constraint
from ringlet.engine.sampling import Sampling
from ringlet.engine.scores import Score
from ringlet.ops.batch import Chunk, latest_of
from ringlet.ops.sample import Draw

FinishReason = Literal["stop", "length", "cancelled"]


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        max_tokens: int,
        end_tokens: Collection[int],
        boundaries: Sequence[int] | None = None,
    ) -> None:
        self.boundaries = boundaries  # where the prompt's messages end; None keeps it out of the cache
        self.constraint: Constraint | None = None
        self.scores: list[Score] | None = None  # of `tokens` and the end token, if wanted
        self.prompt_scores: list[Score] | None = None  # of the prompt from its second token, if wanted
        self.prompt_length = len(prompt)
        self.sampling, self.max_tokens, self.end_tokens = sampling, max_tokens, end_tokens
        self.tokens: list[int] = []  # generated, without the end token
        self.finish_reason: FinishReason | None = None if max_tokens else "length"
        self.known = list(prompt)  # the prompt, then `tokens`
        self.ending: list[int] = []  # the end token, which a device that runs ahead has read too
        self.unread = 0  # tokens that the device has been asked to draw, and the host has not read
        self.cached = 0  # tokens in the device's caches
        self.reused: int | None = None  # tokens that the prefix cache served, once it is admitted
        self.stops: list[int] = []  # where its prefill leaves checkpoints, last first
        self.slot = -1
        self.pages: list[int] = []
        self.promised = 0  # further pages, which it takes as its prefill reaches them
        self.drafted = self.accepted = 0
        self.seed = secrets.randbits(64) if sampling.seed is None else sampling.seed

    @property
    def length(self) -> int:
        return len(self.known) + self.unread

    @property
    def wants_more(self) -> bool:
        return len(self.tokens) + self.unread < self.max_tokens

    def take_chunk(self, count: int) -> Chunk:
        past, self.cached = self.cached, self.cached + count
        return Chunk(self._span(past, self.cached), past, tuple(self.pages), self.slot, self.slot)

    def draft_chunk(self, drafts: Sequence[int]) -> Chunk:
        """The last token and these after it, none of which counts as cached yet."""
        self.drafted += len(drafts)
        return Chunk([self.known[-1], *drafts], self.cached, tuple(self.pages), self.slot, self.slot)

    def take_draw(self) -> Draw:
        draw = self.draw_after((), self.slot)
        self.unread += 1
        return draw

    def draw_after(self, drafts: Sequence[int], place: int) -> Draw:
        """Its random number depends on the seed and its position alone, not on neighbours or restarts."""
        s, length = self.sampling, self.length + len(drafts)
        first = 0 if s.repeat_last_n < 0 else max(length - s.repeat_last_n, 0)
        history = [*self._span(first, self.length), *drafts][first - length :] if s.penalizes else []
        uniform = random.Random(f"{self.seed} {length}").random()
        return Draw(
            place, history, uniform, s.temperature, max(s.top_k, 0), s.top_p, s.min_p,
            s.repeat_penalty, s.presence_penalty, s.frequency_penalty,
        )  # fmt: skip

    def accept(self, token: int) -> None:
        self.unread -= 1
        if token in self.end_tokens:
            self.finish_reason, self.ending = "stop", [token]
            return
        self.known.append(token)
        self.tokens.append(token)
        if len(self.tokens) == self.max_tokens:
            self.finish_reason = "length"

    def _span(self, start: int, stop: int) -> list[int]:
        return self.known[start:stop] + [latest_of(self.slot)] * (stop > len(self.known))
