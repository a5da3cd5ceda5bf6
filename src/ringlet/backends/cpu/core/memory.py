"""Allocates arrays that begin at a cache line, on small pages or on huge ones."""

import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

LINE, HUGE_PAGE = 64, 2 << 20
MAX_CHUNK = 64 << 20


def allocate(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Allocate memory that is committed as it is written. NumPy would commit 2 MiB at a time."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = _map(nbytes) if nbytes >= HUGE_PAGE else _aligned(np.empty(nbytes + LINE, np.uint8), LINE)
    return memory[:nbytes].view(dtype).reshape(shape)


class WeightPool:
    """Lays matrices end to end on huge pages, which spare page faults and the prefetcher's walks."""

    def __init__(self) -> None:
        self._free, self._taken = np.empty(0, np.uint8), 0

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes > len(self._free):  # Chunks grow with the model, so a lone matrix takes only its size.
            size = max(nbytes, min(4 * self._taken, MAX_CHUNK))
            self._free = _map(size, huge=True) if size >= HUGE_PAGE else allocate((size,), np.uint8)
        memory, self._free = self._free[:nbytes], self._free[-(-nbytes // LINE) * LINE :]
        self._taken += nbytes
        return memory.view(dtype).reshape(shape)


def _aligned(memory: np.ndarray, alignment: int) -> np.ndarray:
    spare = -memory.ctypes.data % alignment
    return memory[spare : spare + len(memory) - alignment]


def _map(nbytes: int, *, huge: bool = False) -> np.ndarray:
    try:
        if sys.platform == "win32":
            return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
        pages = mmap.mmap(-1, nbytes + HUGE_PAGE * huge, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    if huge and sys.platform == "linux":
        with suppress(OSError):  # A kernel may be built without huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return _aligned(memory, HUGE_PAGE) if huge else memory
