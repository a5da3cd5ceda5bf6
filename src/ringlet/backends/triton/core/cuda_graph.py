"""Captures launches as a CUDA graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from ringlet.backends.base import Launch
from ringlet.backends.common.kernel_backend import run_each
from ringlet.backends.triton.core import capture_lock
from ringlet.backends.triton.core.compiler import compile_all
from ringlet.backends.triton.core.launch import start_blas


@cache
def _capture_stream(place: torch.device) -> torch.cuda.Stream:
    """Return the one stream for all captures, because cuBLAS keeps a workspace for each stream it meets."""
    return torch.cuda.Stream(place)


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    launches: Sequence[Launch]  # They keep alive the buffers of which the graph has only the addresses.

    def __call__(self) -> None:
        self.graph.replay()


def capture(launches: Sequence[Launch], place: torch.device) -> Launch:
    """Compile and capture the launches, and return their replay."""
    compile_all(launches)
    graph = torch.cuda.CUDAGraph()
    with capture_lock, torch.cuda.stream(_capture_stream(place)):
        start_blas(launches, place)
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run_each(launches)
        finally:
            graph.capture_end()
    return Replay(graph, launches)
