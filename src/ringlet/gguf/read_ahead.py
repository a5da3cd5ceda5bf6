"""Brings a file's pages into memory, and into its map, while something else is waited for."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from ringlet.errors import ModelError
from ringlet.gguf.reader import map_file

CHUNK_BYTES = 128 << 20  # After each, the thread waits some milliseconds for the GIL.
DELAY_SECONDS = 0.05  # A shorter wait is over before reading could gain anything.


@contextmanager
def reading_ahead(path: Path) -> Iterator[mmap.mmap | None]:
    """Touch each page in a thread until the block ends. Whoever opens the file later reports any fault.

    The caller holds the map until it has opened the file, which then shares it.
    """
    over, pages = threading.Event(), None
    with suppress(OSError, ValueError, ModelError):
        pages = map_file(path) if path.is_file() else None

    def touch(content: np.ndarray) -> None:
        over.wait(DELAY_SECONDS)
        for start in range(0, len(content), CHUNK_BYTES):
            if not over.is_set():
                content[start : start + CHUNK_BYTES : mmap.PAGESIZE].max()

    if pages:
        content = np.frombuffer(pages, np.uint8)
        threading.Thread(target=touch, args=[content], name="read-ahead", daemon=True).start()
    try:
        yield pages
    finally:
        over.set()
