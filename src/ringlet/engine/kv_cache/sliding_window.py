"""Layers with sliding-window attention (SWA) keep their KV cache in a smaller pool of pages.

Each page of the KV cache maps to an SWA page, which is allocated on first write and evicted LRU. The pool
has room for all that running sequences can still see, so only what lies behind a window is ever lost.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import count

from ringlet.backends.base import ScheduledSeq
from ringlet.graph.ops.state import PAGE, count_pages


def count_swa_pages(window: int, slots: int, prefill_tokens: int) -> int:
    """Count pages for each sequence's window, part-filled at both ends, and for one step's prompt tokens."""
    return slots * (count_pages(window) + 2) + count_pages(prefill_tokens)


class SlidingWindowPool:
    def __init__(self, window: int, size: int) -> None:
        self._window, self._size = window, size
        self.mapping = OrderedDict[int, int]()  # from page to SWA page, the most recently used last
        self._spare_keys = count(-1, -1)  # These stand for no page.

    def hold(self, pages: Sequence[int], length: int) -> None:
        """Protect from eviction, until the next step, what the token after the first `length` will see."""
        seen = self.seen(length, length)
        for page in pages[seen.start : seen.stop]:
            self.mapping.move_to_end(page)

    def swa_page(self, page: int) -> int:
        if page not in self.mapping:
            full = len(self.mapping) == self._size
            self.mapping[page] = self.mapping.popitem(last=False)[1] if full else len(self.mapping)
        self.mapping.move_to_end(page)
        return self.mapping[page]

    def forget(self, pages: Sequence[int]) -> None:
        """Unmap pages that a sequence took without writing them, so that they pass for no one's window."""
        for page in pages:
            if page in self.mapping:
                self.mapping[spare := next(self._spare_keys)] = self.mapping.pop(page)
                self.mapping.move_to_end(spare, last=False)

    def map_pages(self, seq: ScheduledSeq) -> ScheduledSeq:
        """Fill in `swa_pages`. Those behind the window are never read, and are left as 0."""
        seen = self.seen(seq.num_computed_tokens, seq.num_computed_tokens + len(seq.tokens))
        return seq._replace(swa_pages=[0] * seen.start + [self.swa_page(seq.pages[index]) for index in seen])

    def resumable(self, pages: Sequence[int], length: int) -> int:
        """Return the longest prefix, up to `length` tokens, whose last window is still whole."""
        while lost := [index for index in self.seen(length, length) if pages[index] not in self.mapping]:
            length = lost[0] * PAGE
        return length

    def seen(self, start: int, stop: int) -> range:
        """Return the indices of the pages that the tokens from `start` to `stop` attend to."""
        return range(max(start + 1 - self._window, 0) // PAGE, count_pages(stop))
