"""The prefix cache. It hands out pages and slots, and keeps earlier prompts in those that no sequence needs.

The KV cache can be cut at any token. A recurrent state cannot, so a model that has one resumes only from a
checkpoint: a prefix whose state was saved. A state's *place* is a device slot or, past those, host memory.
Pages are offloaded to the host when the device has none free, and come back when a prompt resumes from them.
Nothing here touches a buffer: it lists copies, which must be made in their order.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ringlet.engine.kv_cache.page_pool import PagePool
from ringlet.engine.kv_cache.sequence import SequenceState
from ringlet.engine.kv_cache.sliding_window import SlidingWindowPool
from ringlet.graph.ops.state import PAGE, count_pages

MAX_PREFIXES = 256  # Each new prompt is compared with all of them.
MIN_CHECKPOINT_GAP = 32  # Computing fewer tokens again is quicker than saving a state.
TAIL = 256  # A long last message gets a checkpoint this many tokens from its end.

CopyKind = Literal["page", "swa_page", "state"]


class Copy(NamedTuple):
    kind: CopyKind
    source: int
    target: int


@dataclass(eq=False)
class Prefix:
    tokens: NDArray[np.int32]
    pages: list[int]
    used: int  # the time of its last use, counted in admissions
    place: int = -1
    fallback: "Prefix | None" = None  # the longest checkpoint that this one continues
    lora_scales: tuple[float, ...] = ()


class PrefixCache:
    """The pages, slots and cached prefixes. `host_states` is None for a model with no recurrent state."""

    def __init__(
        self, pages: PagePool, slots: int, host_states: int | None, swa: SlidingWindowPool | None
    ) -> None:
        self.pages, self.swa = pages, swa
        self.prefixes, self._copies = list[Prefix](), list[Copy]()
        self.free_slots = list(range(slots))[::-1]
        self.free_host_places = list(range(slots, slots + (host_states or 0)))[::-1]
        self._slots, self._recurrent, self._now = slots, host_states is not None, 0

    def admit(self, seq: SequenceState) -> bool:
        """Give a sequence a slot and pages, filled from the best prefix. The caller ensures a spare slot."""
        source, length, alike = self._best_match(seq)
        shared = source.pages[: length // PAGE] if source else []
        if count_pages(seq.length) - sum(map(self.pages.in_use, shared)) > self.pages.unused:
            return False
        self._now += 1
        partial = source.pages[len(shared) : count_pages(length)] if source else []
        # Making room may evict the source. Its part-filled page survives that only on the device.
        shielded = [page for page in partial if self.pages.on_host(page)]
        self.pages.use(shared + shielded)
        if source:
            source.used = self._now
            if self.swa:
                self.swa.hold(shared, length)
        seq.slot = self._take_slot(source)
        if source and self._recurrent:
            self._copies.append(Copy("state", source.place, seq.slot))
        own = [self._take_copy(page) for page in partial]
        self.pages.leave(shielded)
        seq.pages, seq.num_computed_tokens = [*map(self._on_device, shared), *own], length
        seq.reserved_pages = count_pages(seq.length) - len(seq.pages)
        self.pages.unused -= seq.reserved_pages
        seq.checkpoints = self._plan_checkpoints(seq, alike)
        return True

    def grow(self, seq: SequenceState, length: int) -> bool:
        """Give a sequence pages for `length` tokens, if the running sequences leave that many.

        Each new page may offload another to the host, so a long prompt takes them a step at a time.
        """
        needed = max(count_pages(length) - len(seq.pages), 0)
        if needed > self.pages.unused + seq.reserved_pages:
            return False
        self._unreserve(seq, min(needed, seq.reserved_pages))
        seq.pages += [self._take_page() for _ in range(needed)]
        return True

    def take_copies(self) -> list[Copy]:
        """Return the copies that `admit` and `grow` have asked for. Make them before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def checkpoint(self, seq: SequenceState, copies: list[Copy]) -> None:
        """Save what a running sequence has computed as a prefix. Add the copy of its state to `copies`."""
        if (prefix := self._add(seq, seq.token_ids)) and self._recurrent:
            if not (self.free_slots or self.free_host_places):
                self._drop(min(self.prefixes[:-1], key=self._worth, default=prefix))
            if self.free_slots or self.free_host_places:
                prefix.place = (self.free_slots or self.free_host_places).pop()
                copies.append(Copy("state", seq.slot, prefix.place))

    def release(self, seq: SequenceState) -> None:
        """Take back a sequence's memory. Its last state stays where it is, as a checkpoint."""
        keeps = seq.boundaries is not None
        if keeps and (prefix := self._add(seq, seq.token_ids + seq.end_token)) and self._recurrent:
            prefix.place = seq.slot
        else:
            self.free_slots.append(seq.slot)
        self.pages.leave(seq.pages)
        self._unreserve(seq, seq.reserved_pages)
        seq.slot, seq.pages, seq.num_computed_tokens = -1, [], 0

    def _best_match(self, seq: SequenceState) -> tuple[Prefix | None, int, int]:
        """Return a prefix, the tokens that it serves, and the most that any prefix shares with the prompt."""
        if seq.boundaries is None:
            return None, 0, 0
        reusable = seq.cache_keys(seq.token_ids[:-1])  # The last token is computed for its logits.
        common = self._common_lengths(seq, reusable)
        served = {prefix: self._resumable(prefix, length) for prefix, length in common.items()}
        usable = {p: n for p, n in served.items() if n == len(p.tokens) or (n and not self._recurrent)}
        best = max(usable, key=usable.__getitem__, default=None)
        return best, usable[best] if best else 0, max(common.values(), default=0)

    def _resumable(self, prefix: Prefix, length: int) -> int:
        return self.swa.resumable(prefix.pages, length) if self.swa else length

    def _common_lengths(self, seq: SequenceState, tokens: NDArray[np.int32]) -> dict[Prefix, int]:
        def common(other: NDArray[np.int32]) -> int:
            differs = tokens[: len(other)] != other[: len(tokens)]
            return int(differs.argmax()) if differs.any() else len(differs)

        return {each: common(each.tokens) for each in self.prefixes if each.lora_scales == seq.lora_scales}

    def _plan_checkpoints(self, seq: SequenceState, alike: int) -> list[int]:
        """Choose where a prefill saves checkpoints, last first: where later prompts tend to differ."""
        if seq.boundaries is None:
            return []
        if not self._recurrent:
            return [seq.length]
        ends, last = [0, *seq.boundaries], seq.length - 1
        parting = ends[bisect_right(ends, alike) - 1]
        wanted = {*ends[1:2], parting, *ends[-2:]}
        end = ends[-1] if seq.boundaries else last
        if end - max(ends[-2:][0], seq.num_computed_tokens) > 2 * TAIL:
            wanted.add(end - TAIL)
        stops = [seq.num_computed_tokens]
        for stop in sorted(wanted | {end}):
            if stops[-1] + MIN_CHECKPOINT_GAP <= stop <= last:
                stops.append(stop)
        return stops[:0:-1]

    def _add(self, seq: SequenceState, token_ids: list[int]) -> Prefix | None:
        """Keep the sequence's computed tokens as a prefix, unless a kept one already serves as well."""
        if not 0 < seq.num_computed_tokens <= len(token_ids):
            return None
        tokens = seq.cache_keys(token_ids[: seq.num_computed_tokens])
        common = self._common_lengths(seq, tokens)
        shorter = [prefix for prefix, length in common.items() if length == len(prefix.tokens)]
        fallback = max(shorter, key=common.__getitem__, default=None)
        if self._recurrent:
            if len(tokens) - (common[fallback] if fallback else 0) < MIN_CHECKPOINT_GAP:
                return None
        elif any(n == len(tokens) == self._resumable(prefix, n) for prefix, n in common.items()):
            return None
        pages = seq.pages[: count_pages(len(tokens))]
        prefix = Prefix(tokens, pages, self._now, fallback=fallback, lora_scales=seq.lora_scales)
        self.pages.keep(prefix.pages)
        self.prefixes.append(prefix)
        for covered in [] if self._recurrent else shorter:
            self._drop(covered)
        if len(self.prefixes) > MAX_PREFIXES:
            self._drop(min(self.prefixes[:-1], key=self._worth))
        return prefix

    def _take_slot(self, sparing: Prefix | None) -> int:
        while not self.free_slots:
            if self.free_host_places:
                offloaded = min((p for p in self.prefixes if p.place < self._slots), key=lambda p: p.used)
                self.free_slots.append(offloaded.place)
                self._copies.append(Copy("state", offloaded.place, self.free_host_places[-1]))
                offloaded.place = self.free_host_places.pop()
            else:
                self._drop(min(self.prefixes, key=lambda p: (p is sparing, self._worth(p))))
        return self.free_slots.pop()

    def _unreserve(self, seq: SequenceState, pages: int) -> None:
        seq.reserved_pages -= pages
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
        if self.swa:
            self._copies.append(Copy("swa_page", self.swa.mapping[page], self.swa.swa_page(own)))
        return own

    def _on_device(self, page: int) -> int:
        """Return the device's copy of a page that is in use, bringing it back from the host if need be."""
        if not self.pages.on_host(page):
            return page
        self._move(page, target := self._take_page())
        self.pages.leave([page])
        return target

    def _move(self, page: int, target: int) -> None:
        self._copies.append(Copy("page", page, target))
        position = self.pages.positions[page]
        for prefix in self.prefixes:
            if position < len(prefix.pages) and prefix.pages[position] == page:
                prefix.pages[position] = target
        self.pages.hand_over(page, target)

    def _give_up_a_page(self) -> None:
        """Evict the last page of the least recently used prefix, unless something longer holds it too."""
        ends = Counter(prefix.pages[-1] for prefix in self.prefixes)
        passed = {page for page, count in ends.items() if self.pages.count_holders(page) > count}
        oldest = min(self.prefixes, key=lambda p: (p.pages[-1] in passed, p.used))
        if self._recurrent or len(oldest.pages) == 1:
            self._drop(oldest)
        else:
            self.pages.forget([oldest.pages.pop()])
            oldest.tokens = oldest.tokens[: len(oldest.pages) * PAGE]

    def _worth(self, prefix: Prefix) -> float:
        """Return the tokens that a prefix saves, over its age, so a long chat's early checkpoints go."""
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
