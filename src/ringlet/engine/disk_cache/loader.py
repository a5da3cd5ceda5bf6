"""Fills a newly admitted sequence's pages and state from disk, where that holds more than memory did.

Threads read and check a batch of entries while the batch before goes to the device. They lay it out plane by
plane, so that each run of neighbouring pages takes one upload for each plane.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import accumulate, pairwise, takewhile

import numpy as np

from ringlet.engine.core.scheduler import Scheduler
from ringlet.engine.disk_cache.keys import PromptKeys
from ringlet.engine.disk_cache.store import DiskStore, Entry
from ringlet.engine.kv_cache.sequence import SequenceState
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.engine.worker.workspace import Plane
from ringlet.graph.ops.state import PAGE, count_pages

READERS = 16
BATCH_BYTES = 64 << 20


class DiskLoader:
    def __init__(self, store: DiskStore, model: bytes, runner: ModelRunner) -> None:
        self._store, self._model, self._runner = store, model, runner

    def __call__(self, scheduler: Scheduler, seq: SequenceState) -> bool:
        """Return whether the sequence's memory was written. It must then be released, and admitted again."""
        if seq.boundaries is None:
            return False
        cache, tokens = scheduler.cache, seq.cache_keys(seq.token_ids[:-1])
        keys = PromptKeys(self._model, tokens, seq.lora_scales)
        if not (length := self._longest(scheduler, seq, keys)):
            return False
        cache.grow(seq, length)
        self._runner.copy(cache.take_copies())
        fresh = range(seq.num_computed_tokens // PAGE, count_pages(length))
        with ThreadPoolExecutor(READERS, "disk-reader") as readers:
            state = np.empty(_nbytes(states := self._runner.planes("state")), np.uint8)
            has_state = states and readers.submit(self._store.read, keys.entry("state", length), state)
            loaded = self._load(
                readers, keys.pages("page", fresh, length), seq.pages[fresh.start : fresh.stop]
            )
            if loaded and cache.swa:
                scheduler.hold_windows()
                cache.swa.forget(seq.pages[fresh.start :])
                window = _overlap(cache.swa.seen(length, length), fresh)
                targets = [cache.swa.swa_page(seq.pages[index]) for index in window]
                if not (loaded := self._load(readers, keys.pages("swa_page", window, length), targets)):
                    cache.swa.forget(seq.pages[fresh.start :])
            if loaded and has_state and (loaded := has_state.result()):
                _upload(states, state, 1, [seq.slot])
        if loaded:
            seq.num_computed_tokens = length
        return True

    def _longest(self, scheduler: Scheduler, seq: SequenceState, keys: PromptKeys) -> int:
        """Return the longest prefix that is whole on disk, or 0 if it would save less than a page."""
        has, swa, computed = self._store.has, scheduler.cache.swa, seq.num_computed_tokens
        first, most = computed // PAGE, seq.length - 1
        stored = [
            *takewhile(lambda end: has(keys.entry("page", end)), range((first + 1) * PAGE, most + 1, PAGE))
        ]
        limit, recurrent = min((first + len(stored) + 1) * PAGE - 1, most), bool(self._runner.planes("state"))
        for length in sorted(self._store.state_lengths() if stored and recurrent else stored, reverse=True):
            if computed + PAGE <= length <= limit:
                needed = [keys.entry("state", length), keys.entry("page", length)] if recurrent else []
                window = _overlap(swa.seen(length, length), range(first, length)) if swa else range(0)
                if all(map(has, needed + keys.pages("swa_page", window, length))):
                    return length
        return 0

    def _load(self, readers: Executor, entries: Sequence[Entry], targets: Sequence[int]) -> bool:
        """Read pages of one kind into `targets`. Return whether all were sound."""
        if not (entries and (planes := self._runner.planes(entries[0].kind))):
            return True
        rows = min(max(BATCH_BYTES // _nbytes(planes), 1), len(entries))
        batches = [_Batch(planes, rows), _Batch(planes, rows)]

        def read(index: int) -> bool:
            return batches[index // rows % 2].read(self._store, entries[index], index % rows)

        def start(first: int) -> list[Future[bool]]:
            return [readers.submit(read, index) for index in range(len(entries))[first : first + rows]]

        reading = start(0)
        for first in range(0, len(entries), rows):
            current, reading = reading, start(first + rows)
            if not all(each.result() for each in current):
                return False
            _upload(planes, batches[first // rows % 2].data, rows, targets[first : first + rows])
        return True


class _Batch:
    """Holds `rows` entries as `[plane, row, bytes]`. One NumPy call places an entry, without the GIL."""

    def __init__(self, planes: Sequence[Plane], rows: int) -> None:
        self._unit = math.gcd(*(plane.nbytes for plane in planes))
        sizes = [plane.nbytes // self._unit for plane in planes]
        places = np.split(np.arange(rows * sum(sizes)), [rows * end for end in accumulate(sizes[:-1])])
        self._places = np.hstack([each.reshape(rows, -1) for each in places])
        self._entries = np.empty((rows, _nbytes(planes)), np.uint8)
        self.data = planes[-1].backend.staging(self._entries.nbytes)

    def read(self, store: DiskStore, entry: Entry, row: int) -> bool:
        if is_sound := store.read(entry, self._entries[row]):
            self.data.reshape(-1, self._unit)[self._places[row]] = self._entries[row].reshape(-1, self._unit)
        return is_sound


def _upload(planes: Sequence[Plane], data: np.ndarray, rows: int, targets: Sequence[int]) -> None:
    """Upload the first rows of `data`, which is `[plane, rows, bytes]`, to these pages or slots, and wait."""
    runs, ends = [*_runs(targets)], accumulate((rows * plane.nbytes for plane in planes), initial=0)
    for plane, (start, stop) in zip(planes, pairwise(ends), strict=True):
        values = data[start:stop].view(plane.dtype).reshape(rows, *plane.shape)
        for first, last in runs:
            plane.backend.upload(values[first:last], plane.pool[targets[first] : targets[last - 1] + 1])
    for backend in {id(plane.backend): plane.backend for plane in planes}.values():
        backend.synchronize()


def _runs(targets: Sequence[int]) -> Iterator[tuple[int, int]]:
    breaks = (at for at in range(1, len(targets)) if targets[at] != targets[at - 1] + 1)
    return pairwise([0, *breaks, len(targets)])


def _nbytes(planes: Sequence[Plane]) -> int:
    return sum(plane.nbytes for plane in planes)


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
