"""Wall-clock time of work on a device."""

import time
from collections.abc import Callable

from ringlet.backends.base import Backend


def seconds(backend: Backend, work: Callable[[], object]) -> float:
    backend.synchronize()
    start = time.perf_counter()
    work()
    backend.synchronize()
    return time.perf_counter() - start
