"""Has Triton compile, or load from its cache, the kernels of many launches at once."""

import contextvars
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime.cache import triton_key

from ringlet.backends.base import Launch
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.host import count_cores
from ringlet.progress import QUIET_SECONDS, progress


@cache
def start_triton() -> list[Future[Any]]:
    """Start in threads what precedes Triton's first kernel: it hashes its 400 MB, and finds its driver."""
    pool = ThreadPoolExecutor(2)
    jobs = [pool.submit(triton_key), pool.submit(lambda: triton.runtime.driver.active)]
    pool.shutdown(wait=False)
    return jobs


class _Compilers(ThreadPoolExecutor):
    """Each thread also loads its kernel, because Triton then runs a C compiler on the kernel's launcher."""

    def submit(self, compile: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        device = torch.cuda.current_device()

        def compile_and_load() -> Any:
            kernel = compile(*args, **options)
            with torch.cuda.device(device):
                kernel.run  # noqa: B018 (This property loads it.)
            return kernel

        return super().submit(compile_and_load)


def compile_all(launches: Iterable[Launch]) -> None:
    """Compile, on all cores, the kernels that Triton's cache lacks. Show progress if that takes a while."""
    distinct = {_shape_of(launch): launch for launch in launches if isinstance(launch, KernelLaunch)}
    wait(start_triton())
    contextvars.copy_context().run(_compile, distinct.values())  # After an error Triton stays in its mode.


def _compile(launches: Iterable[KernelLaunch]) -> None:
    with _Compilers(count_cores()) as pool, triton.AsyncCompileMode(pool) as mode:
        for launch in launches:
            launch.compile()
        if slow := wait(mode.raw_futures, timeout=QUIET_SECONDS).not_done:
            with progress("Compiling kernels, once for this model and GPU", len(slow)) as advance:
                for _ in as_completed(slow):
                    advance(1)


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
