"""Who holds each page of keys and values."""

from collections import OrderedDict
from collections.abc import Iterable


class Pages:
    """A page is free once no running sequence uses it and no cached prefix keeps it.

    The first `count` are the device's. The others lie in the host's memory, where no kernel can read them.
    """

    def __init__(self, count: int, on_host: int = 0) -> None:
        self.free = list(range(count))[::-1]
        self.free_on_host = list(range(count, count + on_host))[::-1]
        self.unused = count  # free or evictable, and promised to no running sequence
        self.positions = [0] * (count + on_host)  # of a kept page, in each prefix that keeps it
        self._count, self._idle = count, OrderedDict[int, None]()  # the device's that are only kept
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
        """A running sequence's, from its first."""
        for position, page in enumerate(pages):
            self._keepers[page] += 1
            self.positions[page] = position

    def forget(self, pages: list[int]) -> None:
        for page in pages:
            self._keepers[page] -= 1
        self._settle(pages)

    def hand_over(self, page: int, heir: int) -> None:
        """Those that keep `page` now keep `heir`."""
        self._keepers[heir], self._keepers[page] = self._keepers[page], 0
        self.positions[heir] = self.positions[page]
        self._settle([page])

    def longest_idle(self) -> int:
        """Of a sequence's pages, the last."""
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
