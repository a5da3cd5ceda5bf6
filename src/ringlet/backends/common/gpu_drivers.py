"""What can be done about a GPU before PyTorch is imported: to look for its driver, and to start it."""

import ctypes
import os
import re
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

# NVIDIA's driver, that of its Jetsons, and that of WSL.
DEVICE_FILES = "nvidiactl", "nvgpu", "nvhost-gpu", "dxg"


def has_gpu_tools() -> bool:
    return not _are_hidden() and bool(shutil.which("nvidia-smi") or shutil.which("rocm-smi"))


def may_have_gpu() -> bool:
    """Tell whether PyTorch might find a GPU. Every Radeon has AMD's driver, which only a ROCm build uses."""
    if sys.platform == "win32":
        system = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32")
        has_cuda, has_hip = any(system.glob("nvcuda.dll")), any(system.glob("amdhip64*.dll"))
    else:
        has_cuda = any(Path("/dev", name).exists() for name in DEVICE_FILES)
        has_hip = Path("/dev/kfd").exists()
    return has_gpu_tools() or (not _are_hidden() and (has_cuda or (has_hip and _may_be_rocm_build())))


def _may_be_rocm_build() -> bool:
    """Read PyTorch's `version.py`, to spare its import."""
    with suppress(OSError):
        if (spec := find_spec("torch")) and spec.origin:
            source = Path(spec.origin).with_name("version.py").read_bytes()
            return not re.search(rb"^hip\b.*= None\s*$", source, re.MULTILINE)
    return True


def start_cuda(index: int) -> Callable[[], None]:
    """Create a card's primary context in a thread, which takes a second that PyTorch's import can hide.

    PyTorch then finds it made. The result gives it up, and so frees it unless PyTorch uses it by then.
    Any failure is left for PyTorch to meet and report.
    """
    os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")  # as PyTorch would, before the driver reads it

    def retain() -> Callable[[], object] | None:
        with suppress(OSError):
            driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
            card, context = ctypes.c_int(), ctypes.c_void_p()
            found = not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(card), index)
            if found and not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), card):
                return lambda: driver.cuDevicePrimaryCtxRelease_v2(card)
        return None

    pool = ThreadPoolExecutor(1)
    retained = pool.submit(retain)
    pool.shutdown(wait=False)

    def give_up() -> None:
        if release := retained.result():
            release()

    return give_up


def _are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
