"""Hands out pages and slots, and lets those that no sequence needs hold prefixes that were read before.

Keys and values can be cut at any token. A recurrent state cannot, so a model that has one resumes only
from a checkpoint: a prefix whose state was saved. States lie in *places*: first the slots, then the host's.
Pages too move to the host when the device has none free, and come back when a prompt resumes from them.
Nothing here touches a tensor. It lists copies, which must be made in their order.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringlet.engine.pages import Pages
from ringlet.engine.request import Request
from ringlet.engine.windows import Windows
from ringlet.ops.batch import PAGE, count_pages

MOST_PREFIXES = 256  # each new prompt is compared with all of them
LEAST_GAP = 32  # fewer tokens are read again sooner than a state is saved
TAIL = 256  # a long last message gets a checkpoint this far from its end

Kind = Literal["page", "twin", "state"]


class Copy(NamedTuple):
    kind: Kind
    source: int
    target: int


@dataclass(eq=False)
class Prefix:
    tokens: NDArray[np.int32]
    pages: list[int]
    used: int  # when, counted in admissions
    place: int = -1
    fallback: "Prefix | None" = None  # the longest checkpoint that this one continues


class PrefixCache:
    """`host_states` is None for a model with no recurrent state."""

    def __init__(self, pages: Pages, slots: int, host_states: int | None, windows: Windows | None) -> None:
        self.pages, self.windows = pages, windows
        self.prefixes, self._copies = list[Prefix](), list[Copy]()
        self.free_slots = list(range(slots))[::-1]
        self.free_host_places = list(range(slots, slots + (host_states or 0)))[::-1]
        self._slots, self._recurrent, self._now = slots, host_states is not None, 0

    def admit(self, request: Request) -> bool:
        """Gives it a slot and pages, filled as far as any prefix goes. Some slot must have no sequence."""
        source, length, alike = self._best_match(request)
        shared = source.pages[: length // PAGE] if source else []
        if count_pages(request.length) - sum(map(self.pages.in_use, shared)) > self.pages.unused:
            return False
        self._now += 1
        partial = source.pages[len(shared) : count_pages(length)] if source else []
        # Making room may evict the source. On the device its part-filled page outlasts that; on the host not.
        shielded = [page for page in partial if self.pages.on_host(page)]
        self.pages.use(shared + shielded)
        if source:
            source.used = self._now
            if self.windows:
                self.windows.hold(shared, length)
        request.slot = self._take_slot(source)
        if source and self._recurrent:
            self._copies.append(Copy("state", source.place, request.slot))
        own = [self._take_copy(page) for page in partial]
        self.pages.leave(shielded)
        request.pages, request.cached = [*map(self._on_device, shared), *own], length
        request.promised = count_pages(request.length) - len(request.pages)
        self.pages.unused -= request.promised
        request.stops = self._stops(request, alike)
        return True

    def grow(self, request: Request, length: int) -> bool:
        """Gives it pages for so many tokens, if running sequences leave that many.

        Each may send another to the host, so a long prompt takes them a step at a time.
        """
        needed = max(count_pages(length) - len(request.pages), 0)
        if needed > self.pages.unused + request.promised:
            return False
        self._redeem(request, min(needed, request.promised))
        request.pages += [self._take_page() for _ in range(needed)]
        return True

    def take_copies(self) -> list[Copy]:
        """What `admit` and `grow` have asked for. Make them before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def checkpoint(self, request: Request, copies: list[Copy]) -> None:
        """Keeps what a running sequence has read."""
        if (prefix := self._add(request, request.known)) and self._recurrent:
            if not (self.free_slots or self.free_host_places):
                self._drop(min(self.prefixes[:-1], key=self._worth, default=prefix))
            if self.free_slots or self.free_host_places:
                prefix.place = (self.free_slots or self.free_host_places).pop()
                copies.append(Copy("state", request.slot, prefix.place))

    def release(self, request: Request) -> None:
        """Takes its memory back. Its last state stays where it is, as a checkpoint."""
        keeps = request.boundaries is not None
        if keeps and (prefix := self._add(request, request.known + request.ending)) and self._recurrent:
            prefix.place = request.slot
        else:
            self.free_slots.append(request.slot)
        self.pages.leave(request.pages)
        self._redeem(request, request.promised)
        request.slot, request.pages, request.cached = -1, [], 0

    def clear(self) -> None:
        self._copies = []
        while self.prefixes:
            self._drop(self.prefixes[-1])

    def _best_match(self, request: Request) -> tuple[Prefix | None, int, int]:
        """A prefix, how many tokens it serves, and the most that any prefix has in common with the prompt."""
        if request.boundaries is None:
            return None, 0, 0
        common = self._common_lengths(np.array(request.known[:-1], np.int32))  # the last must give logits
        served = {prefix: self._resumable(prefix, length) for prefix, length in common.items()}
        usable = {p: n for p, n in served.items() if n == len(p.tokens) or (n and not self._recurrent)}
        best = max(usable, key=usable.__getitem__, default=None)
        return best, usable[best] if best else 0, max(common.values(), default=0)

    def _resumable(self, prefix: Prefix, length: int) -> int:
        return self.windows.resumable(prefix.pages, length) if self.windows else length

    def _common_lengths(self, tokens: NDArray[np.int32]) -> dict[Prefix, int]:
        def common(other: NDArray[np.int32]) -> int:
            differs = tokens[: len(other)] != other[: len(tokens)]
            return int(differs.argmax()) if differs.any() else len(differs)

        return {prefix: common(prefix.tokens) for prefix in self.prefixes}

    def _stops(self, request: Request, alike: int) -> list[int]:
        """Where its prefill leaves checkpoints, last first: the places where later prompts tend to differ."""
        if request.boundaries is None:
            return []
        if not self._recurrent:
            return [request.length]
        ends, last = [0, *request.boundaries], request.length - 1
        parting = ends[bisect_right(ends, alike) - 1]
        wanted = {*ends[1:2], parting, *ends[-2:]}
        end = ends[-1] if request.boundaries else last
        if end - max(ends[-2:][0], request.cached) > 2 * TAIL:
            wanted.add(end - TAIL)
        stops = [request.cached]
        for stop in sorted(wanted | {end}):
            if stops[-1] + LEAST_GAP <= stop <= last:
                stops.append(stop)
        return stops[:0:-1]

    def _add(self, request: Request, known: list[int]) -> Prefix | None:
        """Unless one that is kept already serves as well."""
        if not 0 < request.cached <= len(known):
            return None
        tokens = np.array(known[: request.cached], np.int32)
        common = self._common_lengths(tokens)
        shorter = [prefix for prefix, length in common.items() if length == len(prefix.tokens)]
        fallback = max(shorter, key=common.__getitem__, default=None)
        if self._recurrent:
            if len(tokens) - (common[fallback] if fallback else 0) < LEAST_GAP:
                return None
        elif any(n == len(tokens) == self._resumable(prefix, n) for prefix, n in common.items()):
            return None
        prefix = Prefix(tokens, request.pages[: count_pages(len(tokens))], self._now, fallback=fallback)
        self.pages.keep(prefix.pages)
        self.prefixes.append(prefix)
        for covered in [] if self._recurrent else shorter:
            self._drop(covered)
        if len(self.prefixes) > MOST_PREFIXES:
            self._drop(min(self.prefixes[:-1], key=self._worth))
        return prefix

    def _take_slot(self, sparing: Prefix | None) -> int:
        while not self.free_slots:
            if self.free_host_places:
                spilled = min((p for p in self.prefixes if p.place < self._slots), key=lambda p: p.used)
                self.free_slots.append(spilled.place)
                self._copies.append(Copy("state", spilled.place, self.free_host_places[-1]))
                spilled.place = self.free_host_places.pop()
            else:
                self._drop(min(self.prefixes, key=lambda p: (p is sparing, self._worth(p))))
        return self.free_slots.pop()

    def _redeem(self, request: Request, pages: int) -> None:
        request.promised -= pages
        self.pages.unused += pages

    def _take_page(self) -> int:
        while not self.pages.free:
            if self.pages.free_on_host:
                self._move(self.pages.longest_idle(), self.pages.free_on_host.pop())
            else:
                self._give_up_a_page()
        return self.pages.take()

    def _take_copy(self, page: int) -> int:
        own = self._take_page()
        self._copies.append(Copy("page", page, own))
        if self.windows:
            self._copies.append(Copy("twin", self.windows.twins[page], self.windows.twin_of(own)))
        return own

    def _on_device(self, page: int) -> int:
        """For a page that is in use."""
        if not self.pages.on_host(page):
            return page
        self._move(page, heir := self._take_page())
        self.pages.leave([page])
        return heir

    def _move(self, page: int, heir: int) -> None:
        self._copies.append(Copy("page", page, heir))
        position = self.pages.positions[page]
        for prefix in self.prefixes:
            if position < len(prefix.pages) and prefix.pages[position] == page:
                prefix.pages[position] = heir
        self.pages.hand_over(page, heir)

    def _give_up_a_page(self) -> None:
        """The prefix that was used longest ago loses its end, unless something longer holds that too."""
        ends = Counter(prefix.pages[-1] for prefix in self.prefixes)
        passed = {page for page, count in ends.items() if self.pages.count_holders(page) > count}
        oldest = min(self.prefixes, key=lambda p: (p.pages[-1] in passed, p.used))
        if self._recurrent or len(oldest.pages) == 1:
            self._drop(oldest)
        else:
            self.pages.forget([oldest.pages.pop()])
            oldest.tokens = oldest.tokens[: len(oldest.pages) * PAGE]

    def _worth(self, prefix: Prefix) -> float:
        """The tokens that it saves, over its age. So a long chat's checkpoints thin out towards its start."""
        saved = len(prefix.tokens) - (len(prefix.fallback.tokens) if prefix.fallback else 0)
        return saved / (1 + self._now - prefix.used)

    def _drop(self, prefix: Prefix) -> None:
        self.prefixes.remove(prefix)
        self.pages.forget(prefix.pages)
        if prefix.place >= 0:
            (self.free_slots if prefix.place < self._slots else self.free_host_places).append(prefix.place)
        for other in self.prefixes:
            if other.fallback is prefix:
                other.fallback = prefix.fallback
