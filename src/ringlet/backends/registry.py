"""Opens the back end for a device's name, or for a tensor."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.common.targets import Target
from ringlet.backends.cpu.backend import CpuBackend
from ringlet.backends.reference.backend import REFERENCE
from ringlet.backends.reference.library import Library
from ringlet.backends.triton.backend import TritonBackend
from ringlet.config import EngineConfig
from ringlet.errors import DeviceError
from ringlet.host import count_cores

# By the name that `--device` takes. For `auto` each is tried in turn, and returns None if it cannot serve.
BACKENDS: dict[str, Callable[[EngineConfig], TorchBackend | None]] = {
    "cuda": TritonBackend.open,
    "cpu": CpuBackend.open,
}


def open_backend(config: EngineConfig | None = None) -> TorchBackend:
    """Open the back end of `config.device`. With `auto`, an unusable GPU is reported and the CPU is taken."""
    config = config or EngineConfig.parse()
    name = re.sub(r"^cuda:[0-9]{1,2}$", "cuda", config.device)
    if name not in ("auto", *BACKENDS):
        raise DeviceError(f"There is no device {config.device!r}; use auto, {', '.join(BACKENDS)} or cuda:N.")
    return next(filter(None, (BACKENDS[each](config) for each in BACKENDS if name in ("auto", each))))


def open_backend_for_rank(config: EngineConfig, rank: int, ranks: int) -> TorchBackend:
    """Open a back end for one of a machine's `ranks` processes. They take GPUs in turn, and share cores."""
    config = replace(config, threads=config.threads or max(count_cores() // ranks, 1))
    backend = open_backend(config)
    if backend.is_cuda and ":" not in config.device:
        return open_backend(replace(config, device=f"cuda:{rank % torch.cuda.device_count()}"))
    return backend


def imitating(backend: TorchBackend, target: Target) -> TorchBackend:
    """Return a back end that lowers as the GPU `target` would, in the memory of `backend`. It cannot run."""
    name = f"{backend.info.name} as {target.name}"
    absent = TritonBackend.absent(target)
    return absent.with_device(place=backend.device.place, name=name, config=backend.config)


_stand_ins: list[TorchBackend] = []


def backend_of(place: torch.device) -> TorchBackend:
    """Return the back end that serves `ringlet.ops` for tensors in `place`."""
    if _stand_ins and _stand_ins[-1].device.place == place:
        return _stand_ins[-1]
    if place.type == "cpu":  # Keep to PyTorch's thread limit, which is 1 in a DataLoader's worker.
        return _opened("cpu", min(_opened("cpu").device.processors, torch.get_num_threads()))
    return _opened(str(place)) if place.type == "cuda" else REFERENCE.with_device(place=place)


def library_of(x: Tensor) -> Library:
    return _library(backend_of(x.device))


@contextmanager
def standing_in(backend: TorchBackend) -> Iterator[None]:
    """Make `backend_of` return `backend` for a while, such as Triton's interpreter for CPU tensors."""
    _stand_ins.append(backend)
    try:
        yield
    finally:
        _stand_ins.pop()


@cache
def _opened(device: str, threads: int | None = None) -> TorchBackend:
    return open_backend(EngineConfig.parse(device=device, threads=threads))


@cache
def _library(backend: TorchBackend) -> Library:
    """Import the kernels only here, so that a CPU needs no Triton and a GPU does not wait for Numba."""
    if isinstance(backend, TritonBackend):
        from ringlet.backends.triton.library import TritonLibrary

        return TritonLibrary(backend)
    if isinstance(backend, CpuBackend):
        from ringlet.backends.cpu.library import CpuLibrary

        return CpuLibrary(backend)
    return Library(backend)
