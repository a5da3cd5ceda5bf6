"""Finds a GPU, and checks that Triton can really use it."""

import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from ringlet.backends.common.device import Device
from ringlet.backends.common.gpu_drivers import has_gpu_tools
from ringlet.backends.common.targets import imitated_target, nearest_target
from ringlet.errors import DeviceError
from ringlet.progress import note

MIN_CAPABILITY = 75  # Turing's


def find_gpu(name: str) -> Device | None:
    """Describe `cuda` or `cuda:N`, or raise `DeviceError`. For `auto`, return None if no GPU is usable."""
    if not torch.cuda.is_available() and not has_gpu_tools():
        if name == "auto":
            return None
        raise DeviceError("No GPU was found; install its driver, or use --device cpu.")
    if not (obstacle := _gpu_obstacle()):
        index = int(name.partition(":")[2] or torch.cuda.current_device())
        if index >= (count := torch.cuda.device_count()):
            raise DeviceError(f"There is no cuda:{index}; the last GPU is cuda:{count - 1}.")
        if not (obstacle := _card_obstacle(index)):
            return _describe_gpu(index)
        for other in range(0 if ":" in name else count):
            if not _card_obstacle(other):
                note(f"Running on cuda:{other}, because cuda:{index} cannot be used: {obstacle}.")
                return _describe_gpu(other)
    if name != "auto":
        raise DeviceError(f"The GPU cannot be used: {obstacle}.")
    note(f"The GPU cannot be used through Triton: {obstacle}.")
    return None


def _describe_gpu(index: int) -> Device:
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


def _card_obstacle(index: int) -> str | None:
    if torch.version.hip is not None:
        return None
    card = torch.cuda.get_device_properties(index)
    capability = 10 * card.major + card.minor
    if capability < MIN_CAPABILITY:
        return f"the {card.name} is older than Turing, which the kernels need; use a newer card or the CPU"
    # Machine code serves the later cards of its generation, and PTX all later cards.
    builds = re.findall(r"(sm|compute)_([0-9]+)", " ".join(torch.cuda.get_arch_list()))
    if builds and not any(
        int(built) <= capability and (kind == "compute" or int(built) // 10 == card.major)
        for kind, built in builds
    ):
        return f"this PyTorch has no code for the {card.name}; install one for sm_{capability}"
    return None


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
