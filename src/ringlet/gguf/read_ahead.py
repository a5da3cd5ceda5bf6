"""Brings a file into the system's page cache while something else is waited for."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CHUNK_BYTES = 16 << 20
DELAY_SECONDS = 0.05  # A shorter wait is over before reading could gain anything.


@contextmanager
def reading_ahead(path: Path) -> Iterator[None]:
    """Read the file in a thread until the block ends. Whoever opens it later reports any fault."""
    over = threading.Event()

    def read() -> None:
        with suppress(OSError, ValueError):
            if not over.wait(DELAY_SECONDS) and path.is_file():
                chunk = bytearray(CHUNK_BYTES)
                with path.open("rb", buffering=0) as file:
                    while not over.is_set() and file.readinto(chunk):
                        pass

    threading.Thread(target=read, name="read-ahead", daemon=True).start()
    try:
        yield
    finally:
        over.set()
