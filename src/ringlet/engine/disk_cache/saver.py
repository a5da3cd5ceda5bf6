"""Writes the cached prefixes to disk, a few entries beside each step, so that no reply waits for it."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import filterfalse
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ringlet.engine.core.scheduler import Scheduler
from ringlet.engine.disk_cache.keys import PromptKeys
from ringlet.engine.disk_cache.store import DiskStore, Entry
from ringlet.engine.kv_cache.prefix_cache import TAIL, Prefix
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.graph.ops.state import PAGE, count_pages
from ringlet.progress import note

MAX_QUEUED = 4  # entries in host memory that wait for the writer
MIN_STATE_GAP = TAIL  # A state is as large as dozens of pages, so one is stored only this far past another.
WAIT_SECONDS = 0.01


class DiskSaver:
    def __init__(self, store: DiskStore, model: bytes, runner: ModelRunner, scheduler: Scheduler) -> None:
        self._store, self._model, self._runner, self._scheduler = store, model, runner, scheduler
        self._writer, self._queued = ThreadPoolExecutor(1, "disk-writer"), deque[Future[Any]]()
        self._stored = WeakKeyDictionary[Prefix, int]()  # the tokens of each seen prefix that go to disk
        self._saving: Iterator[None] = iter(())
        self._failed_stamp, self._causes = 0, set[str]()

    def advance(self, *, idle: bool = False) -> bool:
        """Queue a few entries between steps, and return whether more is to do. If `idle`, wait a little."""
        if idle and self._queued:
            wait([self._queued[0]], WAIT_SECONDS)
        while self._queued and self._queued[0].done():
            self._queued.popleft().result()
        for _ in range(MAX_QUEUED - len(self._queued)):
            if next(self._saving, True):
                prefixes = self._scheduler.cache.prefixes  # They are listed, and saved, oldest first.
                if not prefixes or prefixes[-1] in self._stored:
                    return bool(self._queued)
                self._saving = self._save(next(filterfalse(self._stored.__contains__, prefixes)))
        return True

    def close(self) -> None:
        while self.advance(idle=True):
            pass
        self._writer.shutdown()

    def _save(self, prefix: Prefix) -> Iterator[None]:
        """Yield after each entry. In between, the prefix may move to the host, shrink or be dropped."""
        cache, length = self._scheduler.cache, len(prefix.tokens)
        self._stored[prefix] = before = self._stored.get(prefix.fallback, 0) if prefix.fallback else 0
        if prefix.place < 0:
            length -= length % PAGE
        elif length - before < MIN_STATE_GAP:
            return
        self._stored[prefix], keys = length, PromptKeys(self._model, prefix.tokens, prefix.lora_scales)
        entries = [keys.entry("state", length)] if prefix.place >= 0 else []
        if cache.swa:  # The next prompt may differ a little before this one's end.
            entries += keys.pages("swa_page", cache.swa.seen(max(length - TAIL, 0), length), length)
        entries += keys.pages("page", range(count_pages(length)), length)
        stamp = time.time_ns()
        self._queued.append(missing := self._writer.submit(self._store.touch, entries, stamp))
        while not missing.done():
            yield
        for entry in missing.result():
            if stamp == self._failed_stamp or prefix not in self._scheduler.cache.prefixes:
                return
            if (place := self._place(prefix, entry)) is not None:
                self._runner.copy(cache.take_copies())
                reads = self._runner.download(entry.kind, place)
                self._queued.append(self._writer.submit(self._write, entry, reads, stamp))
                yield

    def _place(self, prefix: Prefix, entry: Entry) -> int | None:
        if entry.kind == "state":
            return prefix.place
        if entry.length > len(prefix.tokens):
            return None
        page, swa = prefix.pages[(entry.length - 1) // PAGE], self._scheduler.cache.swa
        return swa.mapping.get(page) if swa and entry.kind == "swa_page" else page

    def _write(self, entry: Entry, reads: list[Callable[[], np.ndarray]], stamp: int) -> None:
        """Run in the writer's thread. A failure ends the saving of this prefix, and harms no reply."""
        try:
            if stamp == self._failed_stamp or self._store.write(entry, [read() for read in reads], stamp):
                return
            cause = "it is larger than --cache-disk"
        except OSError as error:
            cause = error.strerror or str(error)
        self._failed_stamp = stamp
        if cause not in self._causes:
            self._causes.add(cause)
            note(f"Warning: a prompt was not saved whole in {self._store.folder}: {cause}.")
