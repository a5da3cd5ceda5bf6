"""Signal handlers for Ctrl-C and SIGTERM."""

import signal
import sys
import traceback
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
    if any(_imports_torch(each) for each, _ in traceback.walk_stack(frame)):
        # An exception there can abort with a stack dump, and nothing is to be cleaned up yet.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    sys.exit(128 + number)


def _imports_torch(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch", "<module>")
