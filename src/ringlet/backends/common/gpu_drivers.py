"""Tells, without importing PyTorch, whether this machine may have a GPU that PyTorch can use."""

import os
import shutil
import sys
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


def _are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
