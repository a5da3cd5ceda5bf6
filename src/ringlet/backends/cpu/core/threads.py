"""Runs a list of launches on several threads, with no Python between them.

Nothing waits for a thread that holds no task, so a busy machine, a second caller or a fork only costs speed.
The threads are our own: neither PyTorch's pool nor Numba's is touched.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from queue import SimpleQueue
from typing import Any

import numpy as np

from ringlet.backends.cpu.core.arguments import address_of, pack_arguments
from ringlet.backends.cpu.core.context import Store
from ringlet.backends.cpu.core.kernel import Variant
from ringlet.backends.cpu.core.machine_code import entry_points
from ringlet.backends.cpu.core.memory import allocate
from ringlet.backends.cpu.core.work import BUSY, LINE, POSTED, Job, Row, assist, post, work

FIRST_STRIDE, SIGNAL_CHECK_SECONDS = 16, 0.2  # Return to Python every 16 launches at first, then every 0.2 s.

if sys.platform == "win32":
    YIELD = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
else:
    YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)  # A call frees the GIL.
LOOPS = (
    Variant(work, pack_arguments((Job(0, 0, 0, 0, np.empty(0, np.float32), 0, 0),))[0]),
    Variant(post, pack_arguments((0,))[0]),
    Variant(assist, pack_arguments((0, 0, 0))[0]),
)


class _Helpers:
    """The threads beside the caller's. They watch a board for jobs, and sleep when none comes."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._alarms: list[SimpleQueue[None]] = []
        self._lock, self._board = threading.Lock(), np.zeros(2 * LINE // 8, np.int64)
        self._kept: dict[int, object] = {}  # by address, the memory of the jobs that a helper may still read
        self._arguments: Any = None

    def start(self, job: int, memory: object, threads: int) -> None:
        """Offer the job at this address to helpers 1 to `threads - 1`."""
        with self._lock:
            if not self._arguments:
                work_entry, *others = entry_points(LOOPS)
                self._post, self._assist = map(ENTRY, others)
                self._arguments = pack_arguments((self._board, work_entry, YIELD))[1]
            if not self._board[BUSY // 8]:
                self._kept = {at: kept for at, kept in self._kept.items() if at == self._board[POSTED // 8]}
            self._kept[job] = memory
            self._post(job, None, self._arguments.buffer_info()[0])
            while len(self._alarms) < threads - 1:
                self._alarms.append(alarm := SimpleQueue[None]())
                serving = len(self._alarms), alarm
                threading.Thread(target=self._serve, args=serving, name="ringlet", daemon=True).start()
            for alarm in self._alarms[: threads - 1]:
                if alarm.empty():  # One that is awake finds this when it tires, and looks once more.
                    alarm.put(None)

    def _serve(self, thread: int, alarm: "SimpleQueue[None]") -> None:
        while True:
            alarm.get()
            self._assist(thread, None, self._arguments.buffer_info()[0])


_helpers = _Helpers()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_helpers.forget)  # A child has none of its parent's threads.


class LaunchTable:
    def __init__(self, launches: Sequence[Any], store: Store | None = None) -> None:
        """Compile the launches. Tables of one store run one at a time, so they share thread scratch."""
        self.launches = launches  # The launches keep their arguments alive.
        addresses = entry_points([*LOOPS, *(launch.variant for launch in launches)])
        self._work, self._stride = ENTRY(addresses[0]), FIRST_STRIDE
        self._table = _tabulate(launches, addresses[len(LOOPS) :])
        self._threads = max(min(launch.threads, launch.tasks) for launch in launches) or 1
        shape = self._threads, max(launch.scratch for launch in launches)
        make = partial(_aligned, *shape)
        self._scratch = store.keep(("thread scratch", shape), make) if store else make()

    def run(self) -> None:
        """Run all launches, returning to Python now and then, because only Python can see a Ctrl-C."""
        start, threads = time.perf_counter(), self._threads
        for first in range(0, len(self._table), self._stride):
            table = self._table[first : first + self._stride]
            # The counters are fresh each time, so a helper that arrives late finds every task taken.
            counters = np.zeros((1 + threads + len(table)) * LINE // 8, np.int64)
            counters[0] = self._table[first - 1, Row._fields.index("tasks_so_far")] if first else 0
            addresses = address_of(table), len(table), address_of(counters)
            _, job = pack_arguments((Job(threads, *addresses, self._scratch, self._scratch.shape[1], YIELD),))
            try:
                if threads > 1:
                    _helpers.start(job.buffer_info()[0], (job, table, counters), threads)
            finally:  # Even after a Ctrl-C, helpers must not outlive the buffers.
                self._work(0, None, job.buffer_info()[0])
        self._stride = max(int(len(self._table) * SIGNAL_CHECK_SECONDS / (time.perf_counter() - start)), 1)


def _tabulate(launches: Sequence[Any], entries: Sequence[int]) -> np.ndarray:
    rows, stream = [], (0, 0, 0, 1)
    totals = list(accumulate(launch.tasks for launch in launches))
    for launch, entry, total in zip(launches[::-1], entries[::-1], totals[::-1], strict=True):
        rows.append(Row(entry, launch.packed.buffer_info()[0], launch.tasks, total, *stream))
        if (tiles := launch.streams) is not None:
            stream = address_of(tiles), len(tiles), tiles.strides[0], launch.tasks
    return np.array(rows[::-1], np.int64)


def _aligned(rows: int, floats: int) -> np.ndarray:
    """Allocate zeroed fp32 `[rows, at least floats]`, with each row aligned to a cache line."""
    scratch = allocate((rows, floats // 16 * 16 + 32), np.float32)
    scratch.fill(0)
    return scratch
