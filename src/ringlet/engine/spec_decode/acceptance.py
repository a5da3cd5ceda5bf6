"""The recent acceptance rate of a drafting model."""

from collections.abc import Sequence

from ringlet.engine.planning.spec_costs import PRIOR_ACCEPTANCE

PRIOR_WEIGHT = 4  # tokens' worth of belief in `PRIOR_ACCEPTANCE`
DECAY = 0.98  # the decay per token; forgetting lets a proposer that went out of use come back


class AcceptanceRate:
    def __init__(self) -> None:
        self.proposed: Sequence[int] = ()
        self._read, self._hits, self._tries = 0, 0.0, 0.0

    def update(self, token_ids: Sequence[int]) -> float:
        """Score the last proposal against the tokens that followed, and return the rate."""
        fresh, self._read = token_ids[self._read :], len(token_ids)
        self._hits, self._tries = (x * DECAY ** len(fresh) for x in (self._hits, self._tries))
        for proposed, token in zip(self.proposed, fresh, strict=False):
            self._hits, self._tries = self._hits + (proposed == token), self._tries + 1
            if proposed != token:
                break
        self.proposed = ()
        return (self._hits + PRIOR_ACCEPTANCE * PRIOR_WEIGHT) / (self._tries + PRIOR_WEIGHT)
