"""Chooses an adapter, and tries the kernels on it before its first use. wgpu is imported only if need be."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from ringlet.backends.base import Backend
from ringlet.backends.webgpu.core.device import Device
from ringlet.config import EngineConfig
from ringlet.disk_cache import cache_folder, digest, read_entry, write_entry
from ringlet.errors import DeviceError
from ringlet.progress import note

# These cases of `ringlet check` reach each way in which the kernels use subgroups, barriers and packed words.
TRIAL = (
    "gemv Q4_K", "gemm Q4_K", "embed Q4_K", "add + norm into matmuls, 18", "swiglu + hadamard 1024",
    "attention, llama", "delta, grouped heads", "experts, gate and up in batches", "sample",
)  # fmt: skip
TRIAL_SECONDS = 180
# These exit statuses tell of SIGHUP, SIGINT, SIGKILL, SIGTERM or Windows' Ctrl-C, and nothing of the driver.
INTERRUPTED = {-1, -2, -9, -15, 130, 143, 0xC000013A}
DRIVERS = {
    "linux": "install its Vulkan driver (`apt install libvulkan1 mesa-vulkan-drivers`)",
    "win32": "update its driver",
}


def open_webgpu(config: EngineConfig) -> Backend | None:
    """Open `webgpu` or `webgpu:N`, or raise `DeviceError`. For `auto`, return None if no real GPU works."""
    if config.device != "auto":
        return _open(config)
    try:
        return _open(config) if auto_may_take_adapter() else None
    except DeviceError as error:
        note(f"Running on the CPU. {error}")
        return None


def _open(config: EngineConfig) -> Backend | None:
    is_auto, index = config.device == "auto", int(config.device.partition(":")[2] or 0)
    try:
        from ringlet.backends.webgpu.adapters import describe, list_adapters, open_queue

        adapters = list_adapters()
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(f"WebGPU cannot start ({error}); reinstall wgpu, or use --device cpu.") from error
    from ringlet.backends.webgpu.backend import WebGpuBackend

    devices = [replace(describe(adapter), config=config) for adapter in adapters]
    if is_auto and not (devices and not devices[0].is_software and _passes_trial(devices[0])):
        return None
    if not devices:
        remedy = DRIVERS.get(sys.platform, "update the system")
        raise DeviceError(f"WebGPU found no GPU; {remedy}, or use --device cpu.")
    if index >= len(devices):
        listed = ", ".join(f"webgpu:{i} ({each.name}, {each.api})" for i, each in enumerate(devices))
        raise DeviceError(f"There is no {config.device}; use {listed}.")
    backend = WebGpuBackend(open_queue(adapters[index]), devices[index])
    if is_auto:
        note(f"Running on the {devices[0].name}, through WebGPU on {devices[0].api}.")
    elif devices[index].is_software:
        note(f"{devices[index].name} is a software driver, and very slow; --device cpu is faster.")
    return backend


def auto_may_take_adapter() -> bool:
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # Vulkan itself ignores this wish.
    return not hides_gpus and may_have_adapter()


def may_have_adapter() -> bool:
    """Spare a Linux machine that has no GPU the time to start Vulkan."""
    nodes = "dri/renderD*", "nvidiactl", "dxg"
    return sys.platform != "linux" or any(any(Path("/dev").glob(node)) for node in nodes)


def _passes_trial(device: Device) -> bool:
    """Check the kernels once for each driver, in another process, because a driver's fault may abort it."""
    facts = (
        version("ringlet"),
        device.name,
        device.api,
        device.driver,
        platform.mac_ver()[0],  # Metal's driver comes with macOS, and has no version of its own.
        *filter(device.uses, sorted(device.features)),
    )
    entry = cache_folder() / "adapters" / digest(*(fact.encode() for fact in facts))
    if (verdict := read_entry(entry)) is None:
        note(f"Checking the kernels on the {device.name}, once...")
        if (status := _run_trial(device)) in INTERRUPTED:
            raise DeviceError("The check was interrupted, so the next start repeats it.")
        verdict = b"failed" if status else b"passed"
        with suppress(OSError):
            write_entry(entry, verdict)
    if verdict != b"passed":
        note(
            f"Running on the CPU, because the kernels failed their check on the {device.name}. "
            f"`ringlet check --device webgpu` shows why; delete {entry} to try again."
        )
    return verdict == b"passed"


def _run_trial(device: Device) -> int:
    """Return the check's exit status."""
    command = sys.executable, "-P", "-m", "ringlet", "check", "--device", "webgpu", *TRIAL
    variables = os.environ | {"RINGLET_WEBGPU_DISABLE": ",".join(device.config.webgpu_disable)}
    try:
        return subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=TRIAL_SECONDS
        ).returncode
    except subprocess.TimeoutExpired:
        return 1
    except OSError as error:
        raise DeviceError(f"The check cannot start ({error}); --device webgpu skips it.") from error
