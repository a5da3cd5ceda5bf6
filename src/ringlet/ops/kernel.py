"""A Triton kernel bound to its grid and arguments."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from typing import Any

import triton

from ringlet.device import Device
from ringlet.ops.op import Launch
from ringlet.progress import progress

QUIET_SECONDS = 0.5


class KernelLaunch:
    def __init__(
        self, kernel: Any, grid: tuple[int, ...], device: Device, *args: Any, **options: Any
    ) -> None:
        self.kernel, self.grid, self.args = kernel, grid, args
        self.options = options | ({"launch_pdl": True} if device.overlaps_launches else {})

    def __call__(self) -> None:
        self.kernel[self.grid](*self.args, **self.options)

    def compile(self) -> Any:
        return self.kernel.run(*self.args, grid=self.grid, warmup=True, **self.options)


def compile_all(launches: Iterable[Launch]) -> None:
    """Compiles, on all cores, the kernels that Triton's cache lacks. Shows progress if that takes a while."""
    with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool) as mode:
        for launch in launches:
            if isinstance(launch, KernelLaunch):
                launch.compile()
        if slow := wait(mode.raw_futures, timeout=QUIET_SECONDS).not_done:
            with progress("Compiling kernels, once for this model and GPU", len(slow)) as advance:
                for _ in as_completed(slow):
                    advance(1)
