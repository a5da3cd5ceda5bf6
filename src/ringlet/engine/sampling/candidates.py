"""The tokens that a chain's samplers have left."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np


class Candidates(NamedTuple):
    ids: np.ndarray  # in rising order
    logits: np.ndarray

    @property
    def size(self) -> int:
        return len(self.ids)

    def logprobs(self) -> np.ndarray:
        shifted: np.ndarray = self.logits.astype(np.float64) - self.logits.max()
        shifted -= np.log(np.exp(shifted).sum())
        return shifted

    def where(self, kept: np.ndarray | Sequence[int]) -> Self:
        """Keep those of a mask, or of rising indices."""
        return self._replace(ids=self.ids[kept], logits=self.logits[kept])

    def top(self, count: int) -> Self:
        """Keep the `count` likeliest. Like the device's sampler, it keeps all that tie with the last."""
        if count >= self.size:
            return self
        return self.where(np.flatnonzero(self.logits >= np.partition(self.logits, -count)[-count]))

    def find(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the `tokens` that are candidates, and the indices of those."""
        places = self.ids.searchsorted(tokens).clip(max=self.size - 1)
        present = self.ids[places] == tokens
        return present, places[present]

    def draw(self, uniform: float) -> int:
        """Return the index that a number in [0, 1) picks."""
        masses = np.exp(self.logprobs()).cumsum()
        return min(int(masses.searchsorted(uniform * masses[-1], "right")), self.size - 1)


def entropy(logprobs: np.ndarray) -> float:
    return -float((np.exp(logprobs) * logprobs).sum())
