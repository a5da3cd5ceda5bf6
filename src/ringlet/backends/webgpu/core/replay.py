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

    So after each run another thread encodes the next.
    """

    def __init__(self, queue: Queue, tables: Sequence[CommandTable]) -> None:
        self._queue, self._tables = queue, tables
        self._next: Future[list[Any]] | None = None

    def __call__(self) -> None:
        ready, self._next = self._next, None
        with suppress(RuntimeError):  # An executor takes no work once the main thread has ended.
            self._next = _encoder.submit(self._queue.encode, self._tables)
        for encoded in ready.result() if ready else self._queue.encode(self._tables):
            self._queue.submit(encoded)
