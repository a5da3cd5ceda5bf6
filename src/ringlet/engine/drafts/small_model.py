"""Drafts from a smaller model, in an engine of its own. Its prefix cache takes back what was rejected."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ringlet.engine.drafts.choice import MOST_ROWS
from ringlet.engine.drafts.record import Record
from ringlet.engine.request import Request

if TYPE_CHECKING:
    from ringlet.engine.engine import Engine


class SmallModel:
    """It draws with the request's own random numbers, so it agrees more often than chance would have it."""

    CONTEXT = 4096
    most_sequences = 1  # its cache holds one context

    def __init__(self, engine: "Engine", cost: float, request: Request) -> None:
        self._engine, self.cost = engine, cost
        self._sampling = replace(request.sampling, seed=request.seed, logit_bias={})
        self._record, self._read, self._fits = Record(), 0, True

    def odds(self, known: Sequence[int], count: int) -> list[float]:
        fresh, self._read = known[self._read :], len(known)
        self._fits &= max(fresh, default=0) < self._engine.vocabulary  # heads are padded differently
        return [self._record.odds(known)] * count * self._fits

    def propose(self, known: Sequence[int], count: int) -> list[int]:
        """Past its context it reads a window, which moves by halves so that the cache mostly holds."""
        half = max((self._engine.context - MOST_ROWS) // 2, 1)
        window = known[max(len(known) // half - 1, 0) * half :]
        request = self._engine.submit(window, self._sampling, max_tokens=count, boundaries=[])
        try:
            while not request.finish_reason:
                self._engine.step()
        finally:
            self._engine.cancel(request)
        self._record.proposed = request.tokens
        return request.tokens
