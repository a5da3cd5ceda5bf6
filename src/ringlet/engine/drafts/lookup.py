"""Drafts from the text itself: what followed when the last few tokens came before."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence

KEY = 3  # tokens that must match
CANDIDATES = 16  # the latest places with a key, among which the longest match wins
LENGTHS = 4, 6, 10, 16  # part matches into classes, each with odds of its own
FIRST_ODDS, FIRST_WEIGHT = (0.35, 0.55, 0.75, 0.88, 0.95), 6
MOST_FOLLOWED = 32  # tokens, of those that came while it rested
WORD = array("i").itemsize


class Lookup:
    """It scores its guess at every token, drafted or not, so it learns its odds for free.

    It searches the tokens' bytes, for an index of a long prompt would delay the first token.
    """

    cost, most_sequences = 0.0, 4

    def __init__(self, prompt_length: int) -> None:
        self._read, self._text = prompt_length - 1, bytearray()
        self._source = self._length = 0  # of the match: the place of its next token, and how long it has run
        self._hits = [odds * FIRST_WEIGHT for odds in FIRST_ODDS]
        self._tries = [FIRST_WEIGHT] * len(FIRST_ODDS)

    def odds(self, known: Sequence[int], count: int) -> list[float]:
        self._follow(known)
        classes = (bisect_right(LENGTHS, self._length + i) for i in range(count if self._length else 0))
        return [self._hits[each] / self._tries[each] for each in classes]

    def propose(self, known: Sequence[int], count: int) -> list[int]:
        """A match that runs into the present repeats."""
        period = len(known) - self._source
        return [known[self._source + i % period] for i in range(count)]

    def _follow(self, known: Sequence[int]) -> None:
        self._text += array("i", known[len(self._text) // WORD :])
        for end in range(max(self._read, len(known) - MOST_FOLLOWED) + 1, len(known) + 1):
            if self._length and end == self._read + 1:
                each, hit = bisect_right(LENGTHS, self._length), known[self._source] == known[end - 1]
                self._tries[each] += 1
                self._hits[each] += hit
                self._source, self._length = self._source + 1, hit * (self._length + 1)
            else:
                self._length = 0
            if not self._length:
                matches = ((_alike(known, at, end), at) for at in self._places_after_key(end))
                self._length, self._source = max(matches, default=(0, 0))
            self._read = end

    def _places_after_key(self, end: int) -> Iterator[int]:
        """Where the tokens that come before `end` came earlier, latest first."""
        key, stop = self._text[(end - KEY) * WORD : end * WORD], end * WORD
        for _ in range(CANDIDATES if end > KEY else 0):
            if (stop := self._text.rfind(key, 0, stop - 1) + len(key)) < len(key):
                return
            if stop % WORD == 0:
                yield stop // WORD


def _alike(known: Sequence[int], early: int, late: int) -> int:
    """How many tokens before these two places are the same, as far as it matters."""
    most = min(early, LENGTHS[-1])
    return next((i for i in range(KEY, most) if known[early - 1 - i] != known[late - 1 - i]), most)
