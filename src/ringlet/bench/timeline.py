"""Measures the time that each launch of a step takes on a GPU, from PyTorch's profiler.

With programmatic dependent launch a kernel starts early and then waits, so the kernels' own durations add up
to more than the step. Each is charged only from the end of the one before it, or from its own start if that
is later. Work that it did early, such as fetching weights, is thus free, and the charges add up to the step.
"""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

from ringlet.backends.base import Backend
from ringlet.errors import RingletError

BLAS = "blas"  # the name of a BLAS launch, whose kernels, of any number, have the library's own names


class Event(NamedTuple):
    start: float  # seconds
    stop: float
    name: str


class Charges(NamedTuple):
    """The seconds of one step, divided among what took them."""

    launches: list[float]
    others: float  # PyTorch's kernels between the programs
    idle: float  # time with no kernel running: launch latency, copies, or the host


def record(backend: Backend, work: Callable[[], object]) -> list[Event]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        backend.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        trace = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    kernels = (e for e in trace if e.get("cat") == "kernel")
    return [Event(e["ts"] / 1e6, (e["ts"] + e["dur"]) / 1e6, e["name"]) for e in kernels]


def charge(events: Sequence[Event], names: Sequence[str], steps: int) -> Charges:
    """Average over the last `steps` runs of the launches `names`. The first run recorded may be partial."""
    spans, clock = [], min((event.start for event in events), default=0.0)
    for start, stop, name in sorted(events):
        spans.append((name, max(stop - max(start, clock), 0), max(start - clock, 0)))
        clock = max(clock, stop)

    launches, others, idle = [0.0] * len(names), 0.0, 0.0
    pending, ours = list(range(len(names))) * steps, set(names)
    while pending and spans:
        name, busy, gap = spans.pop()
        idle += gap / steps
        if name in ours:
            while names[pending[-1]] == BLAS:
                pending.pop()
            if names[pending[-1]] != name:
                break
            launches[pending.pop()] += busy / steps
        elif names[pending[-1]] == BLAS:
            launches[pending[-1]] += busy / steps
        else:
            others += busy / steps
    if pending:
        missed = names[pending[-1]]
        raise RingletError(f"The profiler missed {missed}. Check that no other profiler is running.")
    return Charges(launches, others, idle)
