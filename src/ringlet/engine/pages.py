"""Who holds each page of keys and values."""

from collections.abc import Iterable


class Pages:
    """A page is free once no running sequence uses it and no cached prefix keeps it."""

    def __init__(self, count: int) -> None:
        self.free = list(range(count))[::-1]
        self.unused = count  # by running sequences: the free ones, and those that eviction would free
        self._users, self._keepers = [0] * count, [0] * count

    def take(self) -> int:
        page = self.free.pop()
        self.use([page])
        return page

    def use(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.unused -= not self._users[page]
            self._users[page] += 1

    def leave(self, pages: list[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            self.unused += not self._users[page]
        self._free_unheld(pages)

    def keep(self, pages: list[int]) -> None:
        for page in pages:
            self._keepers[page] += 1

    def forget(self, pages: list[int]) -> None:
        for page in pages:
            self._keepers[page] -= 1
        self._free_unheld(pages)

    def in_use(self, page: int) -> bool:
        return self._users[page] > 0

    def has_one_keeper(self, page: int) -> bool:
        return self._keepers[page] == 1 and not self._users[page]

    def _free_unheld(self, pages: list[int]) -> None:
        self.free += [page for page in reversed(pages) if not (self._users[page] or self._keepers[page])]
