"""Drafts from a smaller model in an engine of its own, whose prefix cache rolls back rejected tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ringlet.engine.core.params import SamplingParams
from ringlet.engine.core.request import Request, SamplingRequest
from ringlet.engine.planning.spec_costs import MAX_VERIFY_ROWS
from ringlet.engine.spec_decode.acceptance import AcceptanceRate
from ringlet.engine.worker.model_runner import ModelRunner

DRAFT_CONTEXT = 4096


class DraftEngine(Protocol):
    """The part of `Engine` that drafting uses."""

    context: int
    vocabulary: int
    runner: ModelRunner

    def warm_up(self) -> None: ...

    def submit(
        self, prompt: Sequence[int], params: SamplingParams, *, max_tokens: int, boundaries: Sequence[int]
    ) -> SamplingRequest: ...

    def run_until_done(self, request: Request) -> None: ...


class DraftModelProposer:
    """Drafts from a small model, with the request's own random numbers so that more drafts are accepted."""

    max_sequences = 1  # The draft engine's cache holds one context.

    def __init__(self, engine: DraftEngine, cost: float, request: SamplingRequest) -> None:
        self._engine, self.cost = engine, cost
        self._params = replace(request.params, seed=request.seed, logit_bias={})
        self._rate, self._read, self._fits = AcceptanceRate(), 0, True

    def acceptance_rates(self, token_ids: Sequence[int], count: int) -> list[float]:
        fresh, self._read = token_ids[self._read :], len(token_ids)
        # The two heads may be padded differently.
        self._fits &= max(fresh, default=0) < self._engine.vocabulary
        return [self._rate.update(token_ids)] * count * self._fits

    def propose(self, token_ids: Sequence[int], count: int) -> list[int]:
        """Draft tokens. A long text is cut to a window, which moves by half a context to stay cached."""
        half = max((self._engine.context - MAX_VERIFY_ROWS) // 2, 1)
        window = token_ids[max(len(token_ids) // half - 1, 0) * half :]
        request = self._engine.submit(window, self._params, max_tokens=count, boundaries=[])
        self._engine.run_until_done(request)
        self._rate.proposed = request.tokens
        return request.tokens
