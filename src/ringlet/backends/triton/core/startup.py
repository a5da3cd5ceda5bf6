"""What precedes Triton's first kernel, done in threads. This module does not import PyTorch."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any


@cache
def hash_triton() -> Future[Any]:
    """Have Triton hash its own 400 MB, for the keys of its cache. PyTorch's import can hide that."""
    from triton.runtime.cache import triton_key

    return _in_thread(triton_key)


@cache
def start_triton() -> list[Future[Any]]:
    """Also have it find its driver, which needs PyTorch, and the first time a C compiler."""
    import triton

    return [hash_triton(), _in_thread(lambda: triton.runtime.driver.active)]


def _in_thread(job: Callable[[], object]) -> Future[Any]:
    pool = ThreadPoolExecutor(1)
    future = pool.submit(job)
    pool.shutdown(wait=False)
    return future
