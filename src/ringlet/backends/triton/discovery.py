"""Finds a GPU, and checks that Triton can really use it."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from ringlet.backends.common.device import Device
from ringlet.backends.common.targets import imitated_target, nearest_target
from ringlet.errors import DeviceError
from ringlet.progress import note


def find_gpu(name: str) -> Device | None:
    """Describe `cuda` or `cuda:N`, or raise `DeviceError`. For `auto`, return None if no GPU is usable."""
    if not torch.cuda.is_available() and not _has_gpu_driver():
        if name == "auto":
            return None
        raise DeviceError("No GPU was found; install its driver, or use --device cpu.")
    if obstacle := _gpu_obstacle():
        if name != "auto":
            raise DeviceError(f"The GPU cannot be used: {obstacle}.")
        note(f"Running on the CPU, because the GPU cannot be used: {obstacle}.")
        return None
    return _describe_gpu(int(name.partition(":")[2] or torch.cuda.current_device()))


def _describe_gpu(index: int) -> Device:
    if index >= (count := torch.cuda.device_count()):
        raise DeviceError(f"There is no cuda:{index}; the last GPU is cuda:{count - 1}.")
    facts = torch.cuda.get_device_properties(index)
    nvidia = torch.version.hip is None
    architecture = f"sm_{facts.major}{facts.minor}" if nvidia else facts.gcnArchName.partition(":")[0]
    device = Device(
        torch.device("cuda", index),
        facts.name,
        processors=facts.multi_processor_count,
        shared_memory=getattr(facts, "shared_memory_per_block_optin", facts.shared_memory_per_block),
        overlaps_launches=nvidia and facts.major >= 9,
        target=nearest_target(architecture),
    )
    device = device.imitating(target) if (target := imitated_target()) else device
    if not device.target.matrix_instruction:
        note(f"Triton reaches no matrix cores on the {device.name}, so attention over long prompts is slow.")
    return device


def _has_gpu_driver() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return bool(shutil.which("nvidia-smi") or shutil.which("rocm-smi"))


def _gpu_obstacle() -> str | None:
    if not torch.backends.cuda.is_built():
        return "this PyTorch is a CPU build; install one for CUDA or ROCm (pytorch.org/get-started)"
    if not torch.cuda.is_available():
        return "PyTorch cannot start it; update the GPU's driver, or install a PyTorch that matches it"
    windows = sys.platform == "win32"
    if not importlib.util.find_spec("triton"):
        return f"Triton is missing; run `pip install {'triton-windows' if windows else 'triton'}`"
    if windows:  # triton-windows brings its own compiler.
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "Triton needs a C compiler; install gcc (`apt install gcc`), or point CC at one"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        version = sysconfig.get_python_version()
        return f"Triton needs Python's headers; install them (`apt install python{version}-dev`)"
    return None
