"""The reference counts of the KV cache's pages, which vLLM calls blocks."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """The KV cache's pages. A page is free once no running sequence uses it and no cached prefix keeps it.

    The first `count` pages are on the device. The others are in host memory, where no kernel can read them.
    """

    def __init__(self, count: int, on_host: int = 0) -> None:
        self.free = list(range(count))[::-1]
        self.free_on_host = list(range(count, count + on_host))[::-1]
        self.unused = count  # pages that are free or evictable, and reserved for no running sequence
        self.positions = [0] * (count + on_host)  # each kept page's index in the prefixes that keep it
        self._count, self._idle = count, OrderedDict[int, None]()  # device pages that only prefixes keep
        self._users, self._keepers = [0] * (count + on_host), [0] * (count + on_host)

    def take(self) -> int:
        page = self.free.pop()
        self.use([page])
        return page

    def use(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.unused -= not (self._users[page] or self.on_host(page))
            self._users[page] += 1
            self._idle.pop(page, None)

    def leave(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            self.unused += not (self._users[page] or self.on_host(page))
        self._settle(pages)

    def keep(self, pages: list[int]) -> None:
        """Count a new prefix as a holder of a running sequence's first pages."""
        for position, page in enumerate(pages):
            self._keepers[page] += 1
            self.positions[page] = position

    def forget(self, pages: list[int]) -> None:
        for page in pages:
            self._keepers[page] -= 1
        self._settle(pages)

    def hand_over(self, page: int, target: int) -> None:
        """Move the prefixes' references from `page` to its copy, `target`."""
        self._keepers[target], self._keepers[page] = self._keepers[page], 0
        self.positions[target] = self.positions[page]
        self._settle([page])

    def longest_idle(self) -> int:
        """Return the least recently used page that only prefixes keep. A sequence's last page goes first."""
        return next(iter(self._idle))

    def on_host(self, page: int) -> bool:
        return page >= self._count

    def in_use(self, page: int) -> bool:
        return self._users[page] > 0

    def count_holders(self, page: int) -> int:
        return self._keepers[page] + self._users[page]

    def _settle(self, pages: list[int]) -> None:
        for page in reversed(pages):
            if not (self._users[page] or self._keepers[page]):
                self._idle.pop(page, None)
                (self.free_on_host if self.on_host(page) else self.free).append(page)
            elif not (self._users[page] or self.on_host(page)):
                self._idle.setdefault(page)
