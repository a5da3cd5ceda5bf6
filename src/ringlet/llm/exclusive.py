"""A lock for the engine that is fair, and that Ctrl-C and `fork` cannot leave held."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")


class Exclusive:
    def __init__(self) -> None:
        self._lock, self._turnstile, self._pid = threading.Lock(), threading.Lock(), os.getpid()

    def run(self, action: Callable[[], T]) -> T:
        """Run `action` alone. A context manager is unsafe, since Ctrl-C can land in its `__exit__`."""
        with self._turnstile, self._lock:  # A looping thread must wait behind those that came before it.
            pass
        with self._lock:
            return _uninterrupted(action)

    def is_orphaned(self, in_use: Callable[[], bool]) -> bool:
        """Return whether this process was forked in mid-use. The threads that would finish are not in it."""
        if self._pid != os.getpid():
            if self._turnstile.locked() or self._lock.locked() or in_use():
                return self._pid != os.getpid()  # Another thread of the child may just have adopted it.
            self._pid = os.getpid()
        return False


def _uninterrupted(action: Callable[[], T]) -> T:
    """Hold back a first Ctrl-C until `action` ends, so that no bookkeeping is left half done."""
    handler, held = signal.getsignal(signal.SIGINT), list[FrameType | None]()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return action()

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            handler(number, held.pop())
        else:
            held.append(frame)

    try:
        signal.signal(signal.SIGINT, hold)
        return action()
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held.pop())
