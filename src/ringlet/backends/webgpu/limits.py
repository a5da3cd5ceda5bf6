"""A device's free memory, and its measured bandwidth and rate of arithmetic."""

import time
from collections.abc import Callable
from functools import cache

import psutil

from ringlet import host
from ringlet.backends.webgpu.core.buffer import Array
from ringlet.backends.webgpu.core.device import Device
from ringlet.backends.webgpu.core.memory import GpuMemory
from ringlet.backends.webgpu.vulkan import free_device_memory
from ringlet.progress import note
from ringlet.quant import DType

ASSUMED_MIB = 4096
THREADS, TURNS = 256, 256


def free_memory(device: Device) -> int:
    """WebGPU cannot tell a discrete card's free memory, so Vulkan is asked directly."""
    if mib := device.config.webgpu_memory_mib:
        return mib << 20
    if device.is_software:
        return host.free_memory()
    if not device.is_discrete:
        return min(host.free_memory(), _share_of_host(device))
    return free_device_memory(device.name) or _assume_memory(device.name)


def _share_of_host(device: Device) -> int:
    """Return what the system lets an integrated GPU take. Past it, Metal may drop work without an error."""
    total = psutil.virtual_memory().total
    if device.api == "Metal":  # This follows its recommended working set.
        return round(total * (2 / 3 if total <= 32 << 30 else 3 / 4))
    return max(round(total / 2), free_device_memory(device.name) or 0)


@cache
def _assume_memory(name: str) -> int:
    note(f"The {name} reports no memory, so {ASSUMED_MIB} MiB is assumed; set RINGLET_WEBGPU_MEMORY_MIB.")
    return ASSUMED_MIB << 20


@cache
def copy_bandwidth(memory: GpuMemory) -> float:
    groups = min(128 << 20, memory.device.max_binding_bytes) // (16 * THREADS)
    source, copied = (Array(memory.alloc((groups, 4 * THREADS), DType.F32), "vec4f") for _ in range(2))
    launch = memory.launch("copy", [groups], THREADS=THREADS, source=source, copied=copied)
    return 2 * source.buffer.extent / _best_seconds(memory, launch)


@cache
def matrix_rate(memory: GpuMemory) -> float:
    """Measure the arithmetic that the matmuls use, with no loads. WebGPU reaches no matrix cores."""
    groups, int8 = 16 if memory.device.is_software else 8192, memory.device.uses("int8")
    out = Array(memory.alloc((groups * THREADS,), DType.F32))
    launch = memory.launch("peak", [groups], THREADS=THREADS, TURNS=TURNS, INT8=int8, out=out)
    return (8 if int8 else 2) * 16 * TURNS * THREADS * groups / _best_seconds(memory, launch)


def _best_seconds(memory: GpuMemory, work: Callable[[], object]) -> float:
    calls, times = 1 if memory.device.is_software else 16, []
    for _ in range(4):
        memory.queue.wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        memory.queue.wait()
        times.append(time.perf_counter() - start)
    return min(times) / calls
