"""The hardware's facts, read once, and the checks that a GPU can really be used. Private."""

import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal

import torch

from ringlet import host
from ringlet.errors import DeviceError
from ringlet.progress import note
from ringlet.settings import Settings, imitated_target, read_settings
from ringlet.targets import TARGETS, Target, nearest_target


@dataclass(frozen=True)
class Device:
    place: torch.device
    name: str
    kernels: Literal["reference", "numba", "triton"]
    processors: int = 1  # streaming multiprocessors, or threads
    shared_memory: int = 0  # bytes that one program may use
    overlaps_launches: bool = False  # programmatic dependent launch
    target: Target = TARGETS["sm_90"]  # whose choices the Triton kernels take
    settings: Settings = field(default_factory=Settings)

    @property
    def is_gpu(self) -> bool:
        return self.place.type == "cuda"

    def imitating(self, target: Target) -> "Device":
        """This device, held to another card's choices and limits."""
        return replace(
            self,
            name=f"{self.name} as {target.name}",
            shared_memory=min(self.shared_memory, target.shared_memory),
            overlaps_launches=self.overlaps_launches and target.capability >= 90,
            target=target,
        )

    def free_memory(self) -> int:
        if not self.is_gpu:
            return host.free_memory()
        free, total = torch.cuda.mem_get_info(self.place)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.place))
        ours = min(free + torch.cuda.memory_reserved(self.place), allowed)
        return ours - torch.cuda.memory_allocated(self.place)

    def upload(self, source: torch.Tensor, out: torch.Tensor) -> None:
        """Queues a copy from the host without waiting for the work ahead of it."""
        out.copy_(source.pin_memory() if self.is_gpu else source, non_blocking=True)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes this the current GPU, and words its running out of memory."""
        try:
            with torch.cuda.device(self.place) if self.is_gpu else nullcontext():
                yield
        except (RuntimeError, MemoryError) as error:
            on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
            if not (on_host or isinstance(error, torch.OutOfMemoryError)):
                raise
            name = CPU.name if on_host else self.name
            raise DeviceError(
                f"The {name} ran out of memory; close other programs, or ask for a smaller context (-c)."
            ) from error

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize(self.place)


CPU = Device(torch.device("cpu"), "CPU", "reference")  # the oracle, in plain PyTorch


def absent_gpu(target: Target) -> Device:
    """A target's facts over the CPU's memory: its launches can be bound and compiled, but not run."""
    facts = target.processors, target.shared_memory, target.capability >= 90
    return Device(CPU.place, target.name, "triton", *facts, target)


def pick_device(name: str = "auto", settings: Settings | None = None) -> Device:
    """`auto` takes the first GPU. Past an unusable one it says how to fix that, and takes the CPU."""
    device, settings = _find_device(name), settings or read_settings()
    if device is CPU:
        device = replace(CPU, kernels="numba", processors=settings.threads or host.count_cores())
    return replace(device, settings=settings)


def _find_device(name: str) -> Device:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", name):
        raise DeviceError(f"There is no device {name!r}; use auto, cpu, cuda or cuda:N.")
    if name == "cpu":
        return CPU
    if not torch.cuda.is_available() and not _has_gpu_driver():
        if name == "auto":
            return CPU
        raise DeviceError("No GPU was found; install its driver, or use --device cpu.")
    if obstacle := _gpu_obstacle():
        if name != "auto":
            raise DeviceError(f"The GPU cannot be used: {obstacle}.")
        note(f"Running on the CPU, because the GPU cannot be used: {obstacle}.")
        return CPU
    return _describe_gpu(int(name.partition(":")[2] or torch.cuda.current_device()))


_stand_ins: list[Device] = []


def device_of(place: torch.device) -> Device:
    """What serves tensors that lie in `place`."""
    if _stand_ins and _stand_ins[-1].place == place:
        return _stand_ins[-1]
    if place.type == "cpu":  # with no more threads than PyTorch may take: a DataLoader's worker has one
        return _host_cpu(min(read_settings().threads or host.count_cores(), torch.get_num_threads()))
    return _checked_gpu(place.index) if place.type == "cuda" else replace(CPU, place=place)


@contextmanager
def standing_in(device: Device) -> Iterator[None]:
    """Lets other facts serve a place for a while: the interpreter's, or another card's."""
    _stand_ins.append(device)
    try:
        yield
    finally:
        _stand_ins.pop()


@cache
def _host_cpu(threads: int) -> Device:
    return pick_device("cpu", read_settings({"threads": threads}))


@cache
def _checked_gpu(index: int) -> Device:
    return pick_device(f"cuda:{index}")


def _describe_gpu(index: int) -> Device:
    if index >= (count := torch.cuda.device_count()):
        raise DeviceError(f"There is no cuda:{index}; the last GPU is cuda:{count - 1}.")
    facts = torch.cuda.get_device_properties(index)
    nvidia = torch.version.hip is None
    architecture = f"sm_{facts.major}{facts.minor}" if nvidia else facts.gcnArchName.partition(":")[0]
    device = Device(
        torch.device("cuda", index),
        facts.name,
        "triton",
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
    if windows:  # triton-windows brings its own compiler
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "Triton needs a C compiler; install gcc (`apt install gcc`), or point CC at one"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        version = sysconfig.get_python_version()
        return f"Triton needs Python's headers; install them (`apt install python{version}-dev`)"
    return None
