"""Runs a case and judges it: as it is, and with one kernel's output doubled."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ringlet.backends.base import Backend
from ringlet.backends.registry import has_library
from ringlet.check.harness.case import CallCase, Case, relative_error
from ringlet.check.harness.watch import poisoning, run_doubled, watching

IN_INT8 = {
    "dp4a_gemm",
    "dp4a_gemv",
    "int8_gemm",
    "int8_wgmma",
    "dense_int8_gemm",
    "packed_tiles",
    "packed_batches",
}


class Outcome(NamedTuple):
    error: float
    tolerance: float
    kernels: list[str]  # the kernels that ran, in the order of their first launches
    doubled: bool = False  # whether any kernel's output was doubled

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def is_gpu(backend: Backend) -> bool:
    return backend.info.is_accelerator and not backend.info.is_emulated


def skip_reason(case: Case, backend: Backend) -> str | None:
    if case.gpu_only and not is_gpu(backend):
        return "needs a GPU"
    if isinstance(case, CallCase) and case.is_public and not has_library(backend):
        return "needs a back end that serves ringlet.ops"
    if case.memory > backend.info.largest_buffer:
        return "needs larger buffers than the device has"
    if case.offloads and not backend.info.offloads_experts:
        return "needs a back end that streams experts"
    if case.memory and case.memory > backend.free_memory():
        return f"needs {case.memory >> 30} GiB free"
    return None


def attempt(case: Case, backend: Backend, doubles: Callable[[str], bool] | None = None) -> Outcome:
    """Run a case against its reference. `doubles` picks, by name, the kernels whose output to double."""
    served: list[str] = []
    doubled: list[bool] = []

    def serve(launch: Any, run: Callable[[], None]) -> None:
        served.extend(each.name for each in (launch, *getattr(launch, "parts", ())))
        if doubles and doubles(launch.name):
            doubled.append(run_doubled(launch, run))
        else:
            run()

    with watching(serve), poisoning():
        actual = case.run(backend, eagerly=doubles is not None or not backend.is_cuda)
    tolerance = max(case.tolerance, case.int8_tolerance) if IN_INT8 & {*served} else case.tolerance
    difference = relative_error(actual, case.expected)
    return Outcome(difference, tolerance, list(dict.fromkeys(served)), any(doubled))


def mutate(case: Case, backend: Backend) -> Iterator[tuple[str | None, Outcome]]:
    """Yield the case's outcome with each of its kernels doubled in turn, which must fail.

    First, under None, all other kernels are doubled, which must pass. One that writes nothing is skipped.
    """
    serving = list(dict.fromkeys(launch.name for launch in case.launches(backend)))
    yield None, attempt(case, backend, lambda name: name not in serving)
    for kernel in serving:
        if (outcome := attempt(case, backend, kernel.__eq__)).doubled:
            yield kernel, outcome
