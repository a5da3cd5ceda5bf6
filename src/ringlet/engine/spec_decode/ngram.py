"""N-gram speculative decoding, or prompt lookup: it drafts what followed the last few tokens before."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence

KEY = 3  # tokens that must match
CANDIDATES = 16  # the latest places with a key, among which the longest match wins
LENGTHS = 4, 6, 10, 16  # These divide matches by length into classes, each with its own acceptance rate.
PRIOR_RATES, PRIOR_WEIGHT = (0.35, 0.55, 0.75, 0.88, 0.95), 6
MAX_FOLLOWED = 32  # Only this many of the tokens that came while nothing was drafted are scored.
WORD = array("i").itemsize


class NgramProposer:
    """Scores its guess at every token, drafted or not, and so learns its acceptance rates for free.

    It searches the tokens' bytes, because an index of a long prompt would delay the first token.
    """

    cost, max_sequences = 0.0, 4

    def __init__(self, prompt_length: int) -> None:
        self._read, self._text = prompt_length - 1, bytearray()
        self._source = self._length = 0  # the match's next token, and its length so far
        self._hits = [rate * PRIOR_WEIGHT for rate in PRIOR_RATES]
        self._tries = [PRIOR_WEIGHT] * len(PRIOR_RATES)

    def acceptance_rates(self, token_ids: Sequence[int], count: int) -> list[float]:
        self._follow(token_ids)
        classes = (bisect_right(LENGTHS, self._length + i) for i in range(count if self._length else 0))
        return [self._hits[each] / self._tries[each] for each in classes]

    def propose(self, token_ids: Sequence[int], count: int) -> list[int]:
        """Continue the match. If it runs into the end of the text, it repeats from its start."""
        period = len(token_ids) - self._source
        return [token_ids[self._source + i % period] for i in range(count)]

    def _follow(self, token_ids: Sequence[int]) -> None:
        self._text += array("i", token_ids[len(self._text) // WORD :])
        for end in range(max(self._read, len(token_ids) - MAX_FOLLOWED) + 1, len(token_ids) + 1):
            if self._length and end == self._read + 1:
                each, hit = bisect_right(LENGTHS, self._length), token_ids[self._source] == token_ids[end - 1]
                self._tries[each] += 1
                self._hits[each] += hit
                self._source, self._length = self._source + 1, hit * (self._length + 1)
            else:
                self._length = 0
            if not self._length:
                matches = ((_alike(token_ids, at, end), at) for at in self._places_after_key(end))
                self._length, self._source = max(matches, default=(0, 0))
            self._read = end

    def _places_after_key(self, end: int) -> Iterator[int]:
        """Yield the positions that follow earlier copies of the `KEY` tokens before `end`, latest first."""
        key, stop = self._text[(end - KEY) * WORD : end * WORD], end * WORD
        for _ in range(CANDIDATES if end > KEY else 0):
            if (stop := self._text.rfind(key, 0, stop - 1) + len(key)) < len(key):
                return
            if stop % WORD == 0:
                yield stop // WORD


def _alike(token_ids: Sequence[int], early: int, late: int) -> int:
    """Count the equal tokens before two positions, up to the longest class of match."""
    most = min(early, LENGTHS[-1])
    return next((i for i in range(KEY, most) if token_ids[early - 1 - i] != token_ids[late - 1 - i]), most)
