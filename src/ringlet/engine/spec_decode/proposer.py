"""What speculative decoding asks of a proposer, and the choice of how many tokens each should draft."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from ringlet.engine.core.request import SamplingRequest
from ringlet.engine.planning.spec_costs import MAX_VERIFY_ROWS, MIN_SPEEDUP


class Proposer(Protocol):
    """Drafts tokens for one reply."""

    cost: float  # the time to draft one token, in plain decode steps
    max_sequences: int  # With more sequences running, nothing is drafted.

    def acceptance_rates(self, token_ids: Sequence[int], count: int) -> list[float]:
        """Estimate, for each of up to `count` drafts, the chance that it is right if those before it are."""

    def propose(self, token_ids: Sequence[int], count: int) -> list[int]:
        """Draft `count` tokens, which is no more than `acceptance_rates` has just estimated."""


class Method(NamedTuple):
    """A kind of speculative decoding, set up for one engine."""

    new_proposer: Callable[[SamplingRequest], Proposer]
    warm_up: Callable[[], object] = lambda: None
    cost: float = 0.0  # the `cost` of its proposers


class DraftPlanner:
    """Weighs the proposers' acceptance rates against the fixed `costs` of verifying each number of rows."""

    def __init__(self, method: Method, costs: Sequence[float], max_drafts: int) -> None:
        self.method, self._costs, self._max_drafts = method, costs, max_drafts
        self._proposers = WeakKeyDictionary[SamplingRequest, Proposer]()

    def lengths(self, requests: Sequence[SamplingRequest]) -> dict[SamplingRequest, int]:
        """Choose the drafts that give the most tokens for their time. Return none if a plain step wins."""
        offers: list[tuple[float, SamplingRequest]] = []
        for request in requests:
            if request not in self._proposers:
                self._proposers[request] = self.method.new_proposer(request)
            if len(requests) > self._proposers[request].max_sequences:
                return {}
            limit = min(self._max_drafts, MAX_VERIFY_ROWS - 1, request.max_tokens - len(request.tokens) - 1)
            rates = self._proposers[request].acceptance_rates(request.token_ids, limit)
            offers += [(chance, request) for chance in accumulate(rates, mul)]
        offers.sort(key=lambda offer: -offer[0])
        lengths, tokens, drafting = dict.fromkeys(requests, 0), float(len(requests)), 0.0
        best, best_rate = dict[SamplingRequest, int](), MIN_SPEEDUP * len(requests)
        for (chance, request), cost in zip(offers, self._costs[len(requests) + 1 :], strict=False):
            lengths[request] += 1
            tokens, drafting = tokens + chance, drafting + self._proposers[request].cost
            if (rate := tokens / (cost + drafting)) > best_rate:
                best, best_rate = dict(lengths), rate
        return best

    def propose(self, lengths: dict[SamplingRequest, int]) -> dict[SamplingRequest, list[int]]:
        return {r: self._proposers[r].propose(r.token_ids, n) if n else [] for r, n in lengths.items()}
