"""Runs a list of launches on several threads, with no Python between them.

Threads claim tasks from a counter, and a launch begins when the last one's tasks are finished. Nothing waits
for a thread that has claimed nothing, so a busy machine, a second caller or a fork only costs help. The
threads are our own and sleep between runs: neither PyTorch's pool nor Numba's is touched.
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

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ringlet.ops.cpu.kernel import can_cache, entry_point
from ringlet.progress import progress_if_slow

CLAIMED, FINISHED, COUNTERS = 0, 16, 32  # a launch's two counters lie in cache lines of their own
PATIENCE = 1 << 14  # looks at a counter before a thread offers its core to others
FIRST_STRIDE, DEAF_SECONDS = 16, 0.2  # launches between returns to Python, until their time is known

if sys.platform == "win32":
    YIELD = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
else:
    YIELD = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
WORD = ir.IntType(64)


@intrinsic
def _increment(_: Any, address: Any) -> Any:
    def lower(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return b.atomic_rmw("add", b.inttoptr(arguments[0], WORD.as_pointer()), WORD(1), "acq_rel")

    return types.int64(types.int64), lower


@intrinsic
def _read(_: Any, address: Any) -> Any:
    def lower(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        return b.load_atomic(b.inttoptr(arguments[0], WORD.as_pointer()), "acquire", 8)

    return types.int64(types.int64), lower


@intrinsic
def _call(_: Any, address: Any, words: Any) -> Any:
    def lower(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        function = ir.FunctionType(ir.VoidType(), [WORD] * len(words))
        unpacked = [b.extract_value(arguments[1], i) for i in range(len(words))]
        b.call(b.inttoptr(arguments[0], function.as_pointer()), unpacked)
        return context.get_dummy_value()

    return types.none(types.int64, words), lower


@numba.njit("void(int64[:, ::1], int64[::1], float32[:, :], int64, int64)", nogil=True, cache=can_cache())
def _work(table: Any, counters: Any, scratch: Any, thread: int, offer_core: int) -> None:
    own = np.int64(scratch.ctypes.data) + thread * scratch.strides[0]
    for i in range(len(table)):
        entry, packed, tasks = table[i, 0], table[i, 1], table[i, 2]
        counter = np.int64(counters.ctypes.data) + 8 * COUNTERS * i
        while True:
            task = _increment(counter + 8 * CLAIMED)
            if task >= tasks:
                break
            _call(entry, (task, own, packed))
            _increment(counter + 8 * FINISHED)
        looks = 0
        while _read(counter + 8 * FINISHED) < tasks:
            looks += 1
            if looks > PATIENCE:
                _call(offer_core, (0,))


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
    os.register_at_fork(after_in_child=_helpers.forget)  # a child has none of its parent's threads


class Program:
    def __init__(self, launches: Sequence[Any], after: "Program | None" = None) -> None:
        """It takes the scratch of a program that it only runs `after`, if that is as large as its own."""
        self.launches = launches  # they keep their arguments alive
        variants = dict.fromkeys(launch.variant for launch in launches)
        for variant in progress_if_slow("Compiling kernels, once for this model and CPU", variants):
            entry_point(*variant)
        rows = [(entry_point(*x.variant).address, x.packed.ctypes.data, x.tasks) for x in launches]
        self._table = np.array(rows, np.int64)
        self._stride = FIRST_STRIDE
        self._threads = max(min(launch.threads, launch.tasks) for launch in launches) or 1
        self._scratch: Any = _aligned(self._threads, max(launch.scratch for launch in launches))
        if after and after._scratch.shape == self._scratch.shape:
            self._scratch = after._scratch

    def run(self) -> None:
        """Returns to Python now and then, which alone can see a Ctrl-C."""
        start = time.perf_counter()
        for first in range(0, len(self._table), self._stride):
            table = self._table[first : first + self._stride]
            # Fresh counters: a helper that arrives after the run finds every task claimed.
            work = partial(_work, table, np.zeros(len(table) * COUNTERS, np.int64), self._scratch)
            try:
                _helpers.start([partial(work, thread, YIELD) for thread in range(1, self._threads)])
            finally:  # even after a Ctrl-C, helpers must not outlive the buffers
                work(0, YIELD)
        self._stride = max(int(len(self._table) * DEAF_SECONDS / (time.perf_counter() - start)), 1)


def _aligned(rows: int, floats: int) -> Any:
    """Each row begins a cache line."""
    width = floats // 16 * 16 + 32
    memory = np.zeros(rows * width + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: rows * width].reshape(rows, width)
