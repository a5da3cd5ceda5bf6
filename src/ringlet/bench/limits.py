"""What the hardware can do at best, measured with PyTorch's plainest operations."""

import time
from collections.abc import Callable
from functools import cache

import torch

from ringlet.device import Device

COPY_BYTES = 256 << 20  # more than any cache holds


def seconds(device: Device, work: Callable[[], object]) -> float:
    device.synchronize()
    start = time.perf_counter()
    work()
    device.synchronize()
    return time.perf_counter() - start


@cache
def copy_bandwidth(device: Device) -> float:
    """Bytes read plus bytes written per second."""
    source = torch.randint(256, (COPY_BYTES,), dtype=torch.uint8, device=device.place)
    copy = source.clone()
    return 2 * COPY_BYTES / _least_seconds(device, lambda: copy.copy_(source))


def read_bandwidth(device: Device, nbytes: int) -> float:
    """Over a buffer of this size, since a CPU's cache holds a good part of a small model."""
    words = torch.ones(nbytes // 8, dtype=torch.int64, device=device.place)
    return words.nbytes / _least_seconds(device, words.sum)


@cache
def matrix_rate(device: Device) -> float:
    """Operations per second of the BLAS library: in fp16 on a GPU, in fp32 on a CPU."""
    size, dtype = (8192, torch.float16) if device.is_gpu else (1024, torch.float32)
    a, out = torch.randn(2, size, size, dtype=dtype, device=device.place)
    return 2 * size**3 / _least_seconds(device, lambda: torch.mm(a, a.T, out=out))


def _least_seconds(device: Device, work: Callable[[], object]) -> float:
    calls = 16 if device.is_gpu else 1
    return min(seconds(device, lambda: [work() for _ in range(calls)]) for _ in range(5)) / calls
