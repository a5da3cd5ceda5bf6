"""Has Triton compile, or load from its cache, the kernels of many launches at once."""

import contextvars
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack, closing
from typing import Any

import triton
from torch import Tensor

from ringlet.backends.base import Launch
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.backends.triton.core.startup import start_triton
from ringlet.host import count_cores, free_memory
from ringlet.progress import QUIET_SECONDS, progress

MAX_THREADS = 8  # More would only wait for the GIL.
BUSY_CORES = 4  # The threads keep about this many busy, and other processes may have the rest.
MAX_WORKERS = 8
ROOM_PER_WORKER = 4 << 30  # Each needs 700 MB, and experts may still be loading into the rest.
KERNELS_PER_WORKER = 4  # Fewer are compiled before it would have started.

# Triton 3.6 gives every kernel's launcher the same module name. If two threads load launchers at once,
# one kernel may get the other's.
_loading = threading.Lock()


class _Compilers(ThreadPoolExecutor):
    """Takes the calls that Triton makes for the kernels that it lacks, and holds them until it has all."""

    def __init__(self) -> None:
        super().__init__(min(count_cores(), MAX_THREADS))
        self.kernels: dict[KernelLaunch, Future[Any]] = {}
        self._in_workers: dict[KernelLaunch, Future[None]] = {}
        self._released = threading.Event()

    def collect(self, launches: Iterable[KernelLaunch]) -> None:
        try:
            for launch in launches:
                self._launch = launch  # Triton tells `submit` nothing of it.
                launch.compile()
        finally:
            self._released.set()

    def submit(self, compile: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        def build(launch: KernelLaunch) -> Any:
            self._released.wait()
            if (elsewhere := self._in_workers.get(launch)) and not elsewhere.cancel():
                wait([elsewhere])
            kernel = compile(*args, **options)
            # This runs the C compiler and fills Triton's cache. The launcher itself may be another kernel's.
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        self.kernels[self._launch] = super().submit(build, self._launch)
        return self.kernels[self._launch]

    def wait(self) -> None:
        """If the kernels take a while, show progress, and let other processes take them from the far end."""
        if not (slow := wait(self.kernels.values(), timeout=QUIET_SECONDS).not_done):
            return
        queued = [launch for launch, job in self.kernels.items() if job in slow and not job.running()]
        most = min(count_cores() - BUSY_CORES, free_memory() // ROOM_PER_WORKER, MAX_WORKERS)
        count = min(len(queued) // KERNELS_PER_WORKER, most)
        with (
            progress("Compiling kernels, once for this model and GPU", len(slow)) as advance,
            ExitStack() as stack,
        ):
            if count > 0:
                from ringlet.backends.triton.core.compile_workers import CompileWorkers

                workers = stack.enter_context(closing(CompileWorkers(count)))
                self._in_workers = {launch: workers.submit(launch) for launch in reversed(queued)}
            for _ in as_completed(slow):
                advance(1)


def compile_all(launches: Iterable[Launch]) -> None:
    """Compile, on all cores, the kernels that Triton's cache lacks, and load them."""
    if fresh := [x for x in launches if isinstance(x, KernelLaunch) and not x.is_compiled]:
        wait(start_triton())
        distinct = {_shape_of(launch): launch for launch in fresh}
        context = contextvars.copy_context()  # After an error Triton stays in its mode.
        context.run(_compile, [*distinct.values()])
        for launch in fresh:
            launch.is_compiled = True


def _compile(launches: Sequence[KernelLaunch]) -> None:
    with _loading:
        with _Compilers() as pool, triton.AsyncCompileMode(pool):
            pool.collect(launches)
            pool.wait()
        for job in pool.kernels.values():
            job.result().run  # noqa: B018 (This property loads it.)


def _shape_of(launch: KernelLaunch) -> Hashable:
    """Return a key that the same launch of every layer shares. Triton's own takes far longer to make."""
    return id(launch.kernel), _without_addresses(launch.args), _without_addresses((*launch.options.items(),))


def _without_addresses(x: Any) -> Hashable:
    if isinstance(x, Tensor):
        return x.dtype, x.data_ptr() % 16
    if isinstance(x, tuple):
        return tuple(map(_without_addresses, x))
    if hasattr(x, "block_shape"):  # It is a tensor descriptor: Triton's, or Gluon's, which has a layout.
        return x.base.dtype, *x.block_shape, getattr(x, "layout", None)
    x = getattr(x, "value", x)  # It may be a `constexpr`.
    return x if isinstance(x, int | float | str | None) else id(x)
