"""Compiles kernels in other processes, since a quarter of Triton's compiler holds the GIL.

The workers only fill the cache on disk. Whatever one fails at, the caller compiles itself, and so meets the
error in its own process.
"""

import gc
import io
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import torch
import triton
from triton.runtime.jit import JITFunction

from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.offline_driver import OfflineDriver
from ringlet.host import start_module

ALIGNMENT = 16  # Triton compiles a kernel apart for addresses that this does not divide.


class CompileWorkers:
    """A worker takes a launch only once it has started, and until then the caller may cancel its future."""

    def __init__(self, count: int) -> None:
        self._driver, self._own = OfflineDriver.like_active(), threading.local()
        self._processes: list[subprocess.Popen[bytes]] = []
        variables = {"TRITON_CACHE_DIR": triton.knobs.cache.dir, "CUDA_VISIBLE_DEVICES": ""}
        for _ in range(count):
            with suppress(OSError):  # The system may allow no more processes.
                self._processes.append(start_module(__name__, pipes=True, variables=variables))
        self._unowned = list(self._processes)
        self._threads = ThreadPoolExecutor(count, initializer=self._await_start)

    def submit(self, launch: KernelLaunch) -> Future[None]:
        return self._threads.submit(self._compile, launch)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.communicate()

    def _await_start(self) -> None:
        self._own.process = None
        with suppress(IndexError):
            self._own.process = self._unowned.pop()
            self._own.process.stdout.read(1)

    def _compile(self, launch: KernelLaunch) -> None:
        _Pickler(job := io.BytesIO()).dump((self._driver, launch.kernel, launch.args, launch.options))
        if process := self._own.process:
            process.stdin.write(job.getvalue())
            process.stdin.flush()
            process.stdout.read(1)


class _Pickler(pickle.Pickler):
    """Sends a Triton function by its name, and of a tensor only what shapes the compiled code."""

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, JITFunction):
            return resolve_name, (f"{x.fn.__module__}:{x.fn.__qualname__}",)
        if isinstance(x, torch.Tensor):
            return _stand_in, (x.dtype, x.data_ptr() % ALIGNMENT)
        return NotImplemented


def _stand_in(dtype: torch.dtype, offset: int) -> torch.Tensor:
    return torch.empty(2 * ALIGNMENT, dtype=torch.uint8)[offset:][:ALIGNMENT].view(dtype)


def _serve() -> None:
    """Write a byte whenever this process is ready for a launch."""
    gc.set_threshold(100_000)
    ready = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What the compiler prints must not pass for that byte.
    while os.write(ready, b".") and sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        driver, kernel, args, options = pickle.load(sys.stdin.buffer)
        triton.runtime.driver.set_active(driver)
        with suppress(Exception):
            kernel.run(*args, grid=(1,), warmup=True, **options)


if __name__ == "__main__":
    _serve()
