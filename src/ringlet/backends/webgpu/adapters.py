"""Lists the machine's adapters, and opens one."""

import logging
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from ringlet.backends.webgpu.core.device import WORKGROUP_MEMORY, Device
from ringlet.backends.webgpu.core.queue import Queue
from ringlet.errors import DeviceError

KINDS = "DiscreteGPU", "IntegratedGPU", "Unknown", "CPU"  # the best first, as with the APIs
APIS = "Metal", "Vulkan", "D3D12"  # wgpu compiles for DirectX 12 with FXC, which knows no subgroups.
INT8_VENDORS = 0x10DE, 0x1002, 0x8086  # NVIDIA, AMD and Intel; other GPUs emulate the int8 dot product


@cache
def list_adapters() -> list[Any]:
    """Return the adapters that can run the kernels, the best first."""
    logging.getLogger("wgpu").setLevel(logging.ERROR)
    with suppress(RuntimeError):  # The program that imports Ringlet may have started wgpu already.
        set_instance_extras(backends=["Primary"])
    if sys.platform == "linux":  # Without this variable, Mesa's search for a display prints an error.
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
    usable = [
        adapter
        for adapter in wgpu.gpu.enumerate_adapters_sync()
        if adapter.info["backend_type"] in APIS
        and adapter.limits["max-compute-workgroup-storage-size"] >= WORKGROUP_MEMORY
    ]
    return sorted(
        usable, key=lambda a: (KINDS.index(a.info["adapter_type"]), APIS.index(a.info["backend_type"]))
    )


def describe(adapter: Any) -> Device:
    info, limits = adapter.info, adapter.limits
    is_discrete, is_software = info["adapter_type"] == "DiscreteGPU", info["adapter_type"] == "CPU"
    has_int8 = info["backend_type"] == "Vulkan" and (info["vendor_id"] in INT8_VENDORS or is_software)
    features = {
        "subgroups": "subgroup" in adapter.features,
        "f16": "shader-f16" in adapter.features,
        "int8": has_int8,
    }
    return Device(
        name=info["device"],
        api=info["backend_type"],
        driver=info["description"] or info["vendor"] or "the system's driver",
        is_discrete=is_discrete,
        is_software=is_software,
        features=frozenset(name for name, present in features.items() if present),
        max_threads=limits["max-compute-invocations-per-workgroup"],
        max_bindings=limits["max-storage-buffers-per-shader-stage"],
        max_binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        // 256
        * 256,
        max_buffer_bytes=limits["max-buffer-size"],
        submission_operations=2.0 ** (38 if is_discrete else 35),
    )


@cache
def open_queue(adapter: Any) -> Queue:
    try:
        return Queue(adapter, describe(adapter))
    except RuntimeError as error:
        name = adapter.info["device"]
        raise DeviceError(f"The {name} cannot be opened; update its driver, or use --device cpu.") from error
