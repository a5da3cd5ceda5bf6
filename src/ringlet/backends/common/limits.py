"""A device's peak bandwidth and matmul rate, measured with plain PyTorch operations."""

import time
from collections.abc import Callable
from functools import cache, partial

import torch

COPY_BYTES = 256 << 20  # more than any cache holds


@cache
def copy_bandwidth(place: torch.device | str) -> float:
    """Measure the bytes read plus the bytes written each second."""
    source = torch.randint(256, (COPY_BYTES,), dtype=torch.uint8, device=place)
    copy = source.clone()
    return 2 * COPY_BYTES / _best_seconds(place, lambda: copy.copy_(source))


def read_bandwidth(place: torch.device | str, nbytes: int) -> float:
    """Measure reading a buffer of this size, since a CPU's cache holds a good part of a small model."""
    words = torch.ones(nbytes // 8, dtype=torch.int64, device=place)
    return words.nbytes / _best_seconds(place, words.sum)


@cache
def matrix_rate(place: torch.device | str) -> float:
    """Measure the operations each second of the BLAS library: in fp16 on a GPU, in fp32 on a CPU."""
    size, dtype = (8192, torch.float16) if torch.device(place).type == "cuda" else (1024, torch.float32)
    a, out = torch.randn(2, size, size, dtype=dtype, device=place)
    return 2 * size**3 / _best_seconds(place, lambda: torch.mm(a, a.T, out=out))


def _best_seconds(place: torch.device | str, work: Callable[[], object]) -> float:
    calls, times = 16 if torch.device(place).type == "cuda" else 1, []
    synchronize = partial(torch.get_device_module(place).synchronize, place)
    for _ in range(5):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize()
        times.append(time.perf_counter() - start)
    return min(times) / calls
