"""Runs a case and judges it: as it is, and with one kernel's output doubled."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ringlet.check.case import Case, relative_error
from ringlet.check.watch import poisoning, run_doubled, watching
from ringlet.device import Device

IN_INT8 = {"dp4a_gemm", "packed_tiles", "packed_batches"}


class Outcome(NamedTuple):
    error: float
    tolerance: float
    kernels: list[str]  # that served it, in the order of their first launches
    doubled: bool = False  # whether any output was

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def obstacle(case: Case, device: Device) -> str | None:
    if case.gpu_only and not device.is_gpu:
        return "needs a GPU"
    if case.memory and case.memory > device.free_memory():
        return f"needs {case.memory >> 30} GiB free"
    return None


def attempt(case: Case, device: Device, doubles: Callable[[str], bool] | None = None) -> Outcome:
    """`doubles` picks, by name, the kernels whose output to double."""
    served: list[str] = []
    doubled: list[bool] = []

    def serve(launch: Any, run: Callable[[], None]) -> None:
        served.append(launch.name)
        if doubles and doubles(launch.name):
            doubled.append(run_doubled(launch, run))
        else:
            run()

    with watching(serve), poisoning():
        actual = case.run(device, eagerly=doubles is not None or not device.is_gpu)
    tolerance = max(case.tolerance, case.int8_tolerance) if IN_INT8 & {*served} else case.tolerance
    return Outcome(
        relative_error(actual, case.expected), tolerance, list(dict.fromkeys(served)), any(doubled)
    )


def mutate(case: Case, device: Device) -> Iterator[tuple[str | None, Outcome]]:
    """The case with each kernel that serves it doubled in turn, which must fail. First, under None, with
    every other kernel doubled, which must pass.

    A kernel that finds nothing to write, as when no token needs rescaling, does not serve the case.
    """
    serving = list(dict.fromkeys(launch.name for launch in case.launches(device)))
    yield None, attempt(case, device, lambda name: name not in serving)
    for kernel in serving:
        if (outcome := attempt(case, device, kernel.__eq__)).doubled:
            yield kernel, outcome
