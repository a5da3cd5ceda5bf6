"""A cache of arrays by digest, with a limit on their bytes."""

import threading
from collections import OrderedDict

import numpy as np


class ArrayCache:
    """Drops the least recently used arrays, but never the newest. Threads may share it."""

    def __init__(self, max_bytes: int) -> None:
        self._arrays, self._spare_bytes = OrderedDict[bytes, np.ndarray](), max_bytes
        self._lock = threading.Lock()

    def get(self, digest: bytes) -> np.ndarray | None:
        with self._lock:
            if digest in self._arrays:
                self._arrays.move_to_end(digest)
            return self._arrays.get(digest)

    def put(self, digest: bytes, array: np.ndarray) -> None:
        with self._lock:
            if digest not in self._arrays:
                self._arrays[digest] = array
                self._spare_bytes -= array.nbytes
            while self._spare_bytes < 0 and len(self._arrays) > 1:
                self._spare_bytes += self._arrays.popitem(last=False)[1].nbytes
