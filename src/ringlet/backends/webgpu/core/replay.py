"""Runs a fixed list of dispatches again and again, as a CUDA graph would."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ringlet.backends.webgpu.core.command import CommandTable
from ringlet.backends.webgpu.core.queue import Queue

_encoder = ThreadPoolExecutor(1, thread_name_prefix="ringlet-webgpu")


class Replay:
    """WebGPU submits a command buffer only once, and encoding it takes about as long as a fast GPU's step.

    So with `ahead` another thread encodes the next run after each. That does not suit Metal, where wgpu
    declares the device lost once 4,096 command buffers wait, as they would for a server's many programs.
    """

    def __init__(self, queue: Queue, tables: Sequence[CommandTable], *, ahead: bool) -> None:
        self._queue, self._tables, self._ahead = queue, tables, ahead
        self._next: Future[list[Any]] | None = None

    def __call__(self) -> None:
        if not self._ahead:
            for table in self._tables:
                self._queue.submit(*self._queue.encode([table]))
            return
        ready, self._next = self._next, None
        with suppress(RuntimeError):  # An executor takes no work once the main thread has ended.
            self._next = _encoder.submit(self._queue.encode, self._tables)
        for encoded in ready.result() if ready else self._queue.encode(self._tables):
            self._queue.submit(encoded)
