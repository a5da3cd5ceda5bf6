"""How often a drafting model has been right of late."""

from collections.abc import Sequence

FIRST_ODDS, FIRST_WEIGHT = 0.8, 4
MEMORY = 0.98  # for each token. Forgetting lets a drafter that went out of use come back


class Record:
    def __init__(self) -> None:
        self.proposed: Sequence[int] = ()
        self._read, self._hits, self._tries = 0, 0.0, 0.0

    def odds(self, known: Sequence[int]) -> float:
        fresh, self._read = known[self._read :], len(known)
        self._hits, self._tries = (x * MEMORY ** len(fresh) for x in (self._hits, self._tries))
        for proposed, token in zip(self.proposed, fresh, strict=False):
            self._hits, self._tries = self._hits + (proposed == token), self._tries + 1
            if proposed != token:
                break
        self.proposed = ()
        return (self._hits + FIRST_ODDS * FIRST_WEIGHT) / (self._tries + FIRST_WEIGHT)
