"""Signal handlers for Ctrl-C and SIGTERM."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def handling(number: signal.Signals, handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextmanager
def clean_exit_on_signals() -> Iterator[None]:
    """On SIGINT or SIGTERM, unwind the stack, which removes partial files and restores the cursor."""
    with handling(signal.SIGINT, _exit), handling(signal.SIGTERM, _exit):
        yield


def _exit(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
