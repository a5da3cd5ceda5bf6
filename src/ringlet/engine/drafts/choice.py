"""Whether a step is worth drafting for, and how far. It rests on measured acceptance, and on `costs.py`."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from ringlet.engine.drafts.record import FIRST_ODDS
from ringlet.engine.request import Request
from ringlet.settings import Settings

MOST_ROWS = 16  # of a step with drafts: each sequence's last token, and its drafts
LEAST_GAIN = 1.1


class Drafter(Protocol):
    """Follows one reply."""

    cost: float  # of drafting one token, in plain steps
    most_sequences: int  # running, beyond which it rests

    def odds(self, known: Sequence[int], count: int) -> list[float]:
        """That each of up to `count` drafts is right, if those before it are."""

    def propose(self, known: Sequence[int], count: int) -> list[int]:
        """No more than `odds` has just spoken of."""


class Source(NamedTuple):
    new_drafter: Callable[[Request], Drafter]
    warm_up: Callable[[], object] = lambda: None
    cost: float = 0.0  # that its drafters have


def kind_of_drafts(settings: Settings, *, has_block: bool) -> str | None:
    """A key of `sources.SOURCES`."""
    if settings.spec_type == "none" or settings.spec_draft_n_max == 0:
        return None
    if settings.spec_type in ("lookup", "model"):
        return settings.spec_type
    if settings.spec_type == "auto" and settings.model_draft:
        return "model"
    return "mtp" if has_block else "lookup"


def can_pay(costs: Sequence[float], drafter_cost: float) -> bool:
    """Whether a drafting model is ever tried. Only then are its odds measured."""
    tokens = accumulate(FIRST_ODDS**drafts for drafts in range(MOST_ROWS))
    return any(n > LEAST_GAIN * (costs[i + 1] + i * drafter_cost) for i, n in enumerate(tokens) if i)


class Drafting:
    def __init__(self, source: Source, costs: Sequence[float], most: int) -> None:
        self.source, self._costs, self._most = source, costs, most
        self._drafters = WeakKeyDictionary[Request, Drafter]()

    def lengths(self, requests: Sequence[Request]) -> dict[Request, int]:
        """Rows go to the likeliest drafts, up to the most tokens for the time. Empty if a plain step wins."""
        offers: list[tuple[float, Request]] = []
        for request in requests:
            if request not in self._drafters:
                self._drafters[request] = self.source.new_drafter(request)
            if len(requests) > self._drafters[request].most_sequences:
                return {}
            most = min(self._most, MOST_ROWS - 1, request.max_tokens - len(request.tokens) - 1)
            odds = self._drafters[request].odds(request.known, most)
            offers += [(chance, request) for chance in accumulate(odds, mul)]
        offers.sort(key=lambda offer: -offer[0])
        lengths, tokens, drafting = dict.fromkeys(requests, 0), float(len(requests)), 0.0
        best, best_rate = dict[Request, int](), LEAST_GAIN * len(requests)
        for (chance, request), cost in zip(offers, self._costs[len(requests) + 1 :], strict=False):
            lengths[request] += 1
            tokens, drafting = tokens + chance, drafting + self._drafters[request].cost
            if (rate := tokens / (cost + drafting)) > best_rate:
                best, best_rate = dict(lengths), rate
        return best

    def propose(self, lengths: dict[Request, int]) -> dict[Request, list[int]]:
        return {r: self._drafters[r].propose(r.known, count) if count else [] for r, count in lengths.items()}
