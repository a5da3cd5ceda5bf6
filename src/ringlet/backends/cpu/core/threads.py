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
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ringlet.backends.common.context import Store
from ringlet.backends.cpu.core.kernel import compile_cached, entry_point
from ringlet.progress import progress_if_slow

CLAIMED, FINISHED, COUNTERS = 0, 16, 32  # A launch's two counters lie in separate cache lines.
MAX_SPINS = 1 << 14  # spins on a counter before a thread yields its core
FIRST_STRIDE, SIGNAL_CHECK_SECONDS = 16, 0.2  # Return to Python every 16 launches at first, then every 0.2 s.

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
            if looks > MAX_SPINS:
                _call(offer_core, (0,))


@cache
def _compiled_work() -> Any:
    signature = "void(int64[:, ::1], int64[::1], float32[:, :], int64, int64)"
    return compile_cached(numba.njit, signature, _work, nogil=True)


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
        variants = dict.fromkeys(launch.variant for launch in launches)
        for variant in progress_if_slow("Compiling kernels, once for this model and CPU", variants):
            entry_point(*variant)
        rows = [(entry_point(*x.variant).address, x.packed.ctypes.data, x.tasks) for x in launches]
        self._table = np.array(rows, np.int64)
        self._stride = FIRST_STRIDE
        self._threads = max(min(launch.threads, launch.tasks) for launch in launches) or 1
        shape = self._threads, max(launch.scratch for launch in launches)
        make = partial(_aligned, *shape)
        self._scratch = store.keep(("thread scratch", shape), make) if store else make()
        self._work = _compiled_work()

    def run(self) -> None:
        """Run all launches, returning to Python now and then, because only Python can see a Ctrl-C."""
        start = time.perf_counter()
        for first in range(0, len(self._table), self._stride):
            table = self._table[first : first + self._stride]
            # The counters are fresh each time, so a helper that arrives late finds every task claimed.
            work = partial(self._work, table, np.zeros(len(table) * COUNTERS, np.int64), self._scratch)
            try:
                _helpers.start([partial(work, thread, YIELD) for thread in range(1, self._threads)])
            finally:  # Even after a Ctrl-C, helpers must not outlive the buffers.
                work(0, YIELD)
        self._stride = max(int(len(self._table) * SIGNAL_CHECK_SECONDS / (time.perf_counter() - start)), 1)


def _aligned(rows: int, floats: int) -> Any:
    """Allocate zeroed fp32 `[rows, at least floats]`, with each row aligned to a cache line."""
    width = floats // 16 * 16 + 32
    memory = np.zeros(rows * width + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: rows * width].reshape(rows, width)
