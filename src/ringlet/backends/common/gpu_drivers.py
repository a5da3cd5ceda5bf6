"""What can be done about a GPU before PyTorch is imported: to look for its driver, and to start it."""

import ctypes
import os
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

# NVIDIA's driver, that of its Jetsons, AMD's, and that of WSL.
DEVICE_FILES = "nvidiactl", "nvgpu", "nvhost-gpu", "kfd", "dxg"


def has_gpu_tools() -> bool:
    return not _are_hidden() and bool(shutil.which("nvidia-smi") or shutil.which("rocm-smi"))


def may_have_gpu() -> bool:
    if sys.platform == "win32":
        system = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32")
        drivers = [*system.glob("nvcuda.dll"), *system.glob("amdhip64*.dll")]
    else:
        drivers = [path for name in DEVICE_FILES if (path := Path("/dev", name)).exists()]
    return has_gpu_tools() or (bool(drivers) and not _are_hidden())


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
