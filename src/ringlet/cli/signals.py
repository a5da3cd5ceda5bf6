"""What Ctrl-C and `kill` do at each stage of a command."""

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
    """Unwinds the stack before exiting, which removes partial files and gives the cursor back."""
    with handling(signal.SIGINT, _exit), handling(signal.SIGTERM, _exit):
        yield


def _exit(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
