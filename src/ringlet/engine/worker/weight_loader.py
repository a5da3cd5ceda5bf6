"""Loads one stage's weights, in a thread if the start has other work to do meanwhile."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ringlet.engine.planning.plan import Stage
from ringlet.progress import progress
from ringlet.weights import WeightFile


class WeightLoader:
    def __init__(self, stage: Stage, store: Any, file: WeightFile) -> None:
        self._backend, self._file, self.bytes_left = stage.backend, file, stage.weight_bytes
        self._fills = deque(stage.backend.reserve_matrices(store, stage.matrices))
        # The thread holds the lock while it runs. A `join` that Ctrl-C has interrupted never waits again.
        self._loading, self._stopping = threading.Lock(), threading.Event()

    @property
    def is_done(self) -> bool:
        return not self._fills

    def start(self) -> None:
        """Load in a thread. Only a host can have its programs bound before its weights are in place."""
        threading.Thread(target=self._load_in_background, name="weight-loader").start()

    def stop(self) -> None:
        self._stopping.set()
        with self._loading:
            pass

    def finish(self) -> None:
        """Load what is left, with a progress bar."""
        self.stop()
        with progress("Loading", self.bytes_left) as advance, self._backend.in_use():
            while self._fills:
                self._fill_next(advance)
        self.bytes_left = 0
        self._backend.release_memory()

    def _load_in_background(self) -> None:
        with self._loading, suppress(Exception):  # `finish` repeats a call that failed, and so raises.
            while self._fills and not self._stopping.is_set() and threading.main_thread().is_alive():
                self._fill_next(lambda nbytes: None)

    def _fill_next(self, advance: Callable[[int], None]) -> None:
        def loaded(nbytes: int) -> None:
            if self._backend.info.shares_host_memory or self._backend.info.is_integrated:
                self._file.release()  # Otherwise the process would hold its weights twice.
            self.bytes_left -= nbytes
            advance(nbytes)

        self._fills[0](loaded)
        self._fills.popleft()
