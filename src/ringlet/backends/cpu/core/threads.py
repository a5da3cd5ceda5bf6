"""Runs a list of launches on several threads, with no Python between them.

Threads claim tasks from a counter, and a launch begins when the previous one's tasks are finished. Nothing
waits for a thread that has claimed nothing, so a busy machine, a second caller or a fork only costs speed.
The threads are our own and sleep between runs: neither PyTorch's pool nor Numba's is touched.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from ringlet.backends.cpu.core.arguments import address_of, pack_arguments
from ringlet.backends.cpu.core.context import Store
from ringlet.backends.cpu.core.kernel import Variant, jit
from ringlet.backends.cpu.core.machine_code import entry_points
from ringlet.backends.cpu.core.memory import allocate
from ringlet.backends.cpu.core.values import Pointer
from ringlet.backends.cpu.core.vector import atomic_add, atomic_load, call_entry

CLAIMED, FINISHED, COUNTERS = 0, 16, 32  # A launch's two counters lie in separate cache lines.
MAX_SPINS = 1 << 14  # spins on a counter before a thread yields its core
FIRST_STRIDE, SIGNAL_CHECK_SECONDS = 16, 0.2  # Return to Python every 16 launches at first, then every 0.2 s.

if sys.platform == "win32":
    YIELD = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
else:
    YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)  # A call frees the GIL.


@jit
def work(
    thread: int, scratch: Pointer, table: int, launches: int, counters: int, stride: int, offer_core: int
) -> None:
    own = scratch + thread * stride
    for i in range(launches):
        row, counter = table + 24 * i, counters + 8 * COUNTERS * i
        entry, packed, tasks = atomic_load(row), atomic_load(row + 8), atomic_load(row + 16)
        while True:
            task = atomic_add(counter + 8 * CLAIMED, 1)
            if task >= tasks:
                break
            call_entry(entry, task, own, packed)
            atomic_add(counter + 8 * FINISHED, 1)
        looks = 0
        while atomic_load(counter + 8 * FINISHED) < tasks:
            looks += 1
            if looks > MAX_SPINS:
                call_entry(offer_core, 0, own, 0)


WORK = Variant(work, pack_arguments((0,) * 5)[0])


class _Helpers:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._count = 0

    def start(self, jobs: Sequence[Callable[[], None]]) -> None:
        while self._count < len(jobs):
            self._count += 1
            threading.Thread(target=self._serve, name="ringlet", daemon=True).start()
        for job in jobs:
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


_helpers = _Helpers()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_helpers.forget)  # A child has none of its parent's threads.


class LaunchTable:
    """A table of native calls: the CPU's counterpart of a CUDA graph."""

    def __init__(self, launches: Sequence[Any], store: Store | None = None) -> None:
        """Compile the launches. Tables of one store run one at a time, so they share thread scratch."""
        self.launches = launches  # The launches keep their arguments alive.
        *entries, loop = entry_points([*(launch.variant for launch in launches), WORK])
        rows = [
            (entry, x.packed.buffer_info()[0], x.tasks) for entry, x in zip(entries, launches, strict=True)
        ]
        self._table, self._loop = np.array(rows, np.int64), ENTRY(loop)
        self._stride = FIRST_STRIDE
        self._threads = max(min(launch.threads, launch.tasks) for launch in launches) or 1
        shape = self._threads, max(launch.scratch for launch in launches)
        make = partial(_aligned, *shape)
        self._scratch = store.keep(("thread scratch", shape), make) if store else make()

    def run(self) -> None:
        """Run all launches, returning to Python now and then, because only Python can see a Ctrl-C."""
        start = time.perf_counter()
        for first in range(0, len(self._table), self._stride):
            table = self._table[first : first + self._stride]
            # The counters are fresh each time, so a helper that arrives late finds every task claimed.
            job = partial(self._work, table, np.zeros(len(table) * COUNTERS, np.int64))
            try:
                _helpers.start([partial(job, thread) for thread in range(1, self._threads)])
            finally:  # Even after a Ctrl-C, helpers must not outlive the buffers.
                job(0)
        self._stride = max(int(len(self._table) * SIGNAL_CHECK_SECONDS / (time.perf_counter() - start)), 1)

    def _work(self, table: np.ndarray, counters: np.ndarray, thread: int) -> None:
        _, words = pack_arguments((table, len(table), counters, self._scratch.shape[1], YIELD))
        self._loop(thread, address_of(self._scratch), words.buffer_info()[0])


def _aligned(rows: int, floats: int) -> np.ndarray:
    """Allocate zeroed fp32 `[rows, at least floats]`, with each row aligned to a cache line."""
    scratch = allocate((rows, floats // 16 * 16 + 32), np.float32)
    scratch.fill(0)
    return scratch
