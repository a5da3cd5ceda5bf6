"""The time that work takes on a device, with the host's share left out."""

import statistics
import timeit
from collections.abc import Callable
from itertools import pairwise

import torch

from ringlet.backends.common.backend import TorchBackend

CYCLED_BYTES = 256 << 20  # of inputs between two reads of the same one, so that no L2 cache can hold them
REPLAYS = 9


def median_seconds(backend: TorchBackend, replay: Callable[[], object]) -> float:
    """Replays are queued back to back, and the first only warms up."""
    if not backend.is_cuda:
        return timeit.timeit(replay, number=1)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        replay()
        mark.record()
    backend.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(marks)) / 1e3


def recorded(backend: TorchBackend, work: Callable[[], object]) -> Callable[[], object]:
    """`work` as a CUDA graph."""
    if not backend.is_cuda:
        return work
    work()  # compiles, and makes the libraries' handles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay
