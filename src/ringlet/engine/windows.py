"""Layers with a sliding window keep their keys and values in a smaller pool, of *twins*.

A page gets a twin when it is written, and loses it when a twin is wanted and its own was read longest ago.
The pool has room for all that running sequences can still see, so only what lies behind a window is lost.
"""

from collections import OrderedDict
from collections.abc import Sequence

from ringlet.ops.batch import PAGE, Chunk, count_pages


def count_twins(window: int, slots: int, prefill_tokens: int) -> int:
    """Each sequence's window, with a part-filled page at both ends, and one step's prompt tokens."""
    return slots * (count_pages(window) + 2) + count_pages(prefill_tokens)


class Windows:
    def __init__(self, window: int, twins: int) -> None:
        self._window, self._size = window, twins
        self.twins = OrderedDict[int, int]()  # by page, the latest read last

    def hold(self, pages: Sequence[int], length: int) -> None:
        """Shields, until the next step, what the token after the first `length` will see."""
        seen = self._seen(length, length)
        for page in pages[seen.start : seen.stop]:
            self.twins.move_to_end(page)

    def twin_of(self, page: int) -> int:
        if page not in self.twins:
            full = len(self.twins) == self._size
            self.twins[page] = self.twins.popitem(last=False)[1] if full else len(self.twins)
        self.twins.move_to_end(page)
        return self.twins[page]

    def with_twins(self, chunk: Chunk) -> Chunk:
        seen = self._seen(chunk.past, chunk.past + len(chunk.tokens))
        return chunk._replace(twins=[0] * seen.start + [self.twin_of(chunk.pages[index]) for index in seen])

    def resumable(self, pages: Sequence[int], length: int) -> int:
        """The most tokens, up to `length`, whose last window is still whole."""
        while lost := [index for index in self._seen(length, length) if pages[index] not in self.twins]:
            length = lost[0] * PAGE
        return length

    def _seen(self, past: int, stop: int) -> range:
        return range(max(past + 1 - self._window, 0) // PAGE, count_pages(stop))
