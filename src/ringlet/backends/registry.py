"""Opens the back end for a device's name, or for a tensor. Only a GPU or a tensor makes it import PyTorch."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, cast

from ringlet.backends.base import Backend
from ringlet.backends.common.gpu_drivers import may_have_gpu, start_cuda
from ringlet.backends.common.kernel_backend import KernelBackend
from ringlet.backends.common.targets import Target
from ringlet.backends.cpu.backend import CpuBackend
from ringlet.backends.webgpu.discovery import open_webgpu
from ringlet.config import EngineConfig
from ringlet.errors import DeviceError
from ringlet.host import count_cores

if TYPE_CHECKING:
    import torch

    from ringlet.backends.reference.library import Library


def _open_triton(config: EngineConfig) -> Backend | None:
    is_first = "torch" not in sys.modules
    if is_first and config.device == "auto" and not may_have_gpu():
        return None
    index = int(config.device.partition(":")[2] or 0)
    give_up, backend = start_cuda(index) if is_first else None, None
    try:
        if is_first:
            from ringlet.backends.triton.core.startup import hash_triton

            with suppress(ImportError):  # `find_gpu` says so if Triton is missing.
                hash_triton()
        from ringlet.backends.triton.backend import TritonBackend

        return (backend := TritonBackend.open(config))
    finally:
        if give_up and not (backend and backend.device.place.index == index):
            give_up()


# By the name that `--device` takes. For `auto` each is tried in turn, and returns None if it cannot serve.
BACKENDS: dict[str, Callable[[EngineConfig], Backend | None]] = {
    "cuda": _open_triton,
    "webgpu": open_webgpu,
    "cpu": CpuBackend.open,
}
ALIASES = {"vulkan": "webgpu", "metal": "webgpu"}


def open_backend(config: EngineConfig | None = None) -> Backend:
    """Open the back end of `config.device`. With `auto`, an unusable GPU is reported and the CPU is taken."""
    config = config or EngineConfig.parse()
    name = re.sub(r"^(cuda|webgpu|vulkan|metal):[0-9]{1,2}$", r"\1", config.device)
    name = ALIASES.get(name, name)
    if name not in ("auto", *BACKENDS):
        raise DeviceError(
            f"There is no device {config.device!r}; use auto, {', '.join(BACKENDS)}, cuda:N or webgpu:N."
        )
    return next(filter(None, (BACKENDS[each](config) for each in BACKENDS if name in ("auto", each))))


def open_backend_for_rank(config: EngineConfig, rank: int, ranks: int) -> Backend:
    """Open a back end for one of a machine's `ranks` processes. They take GPUs in turn, and share cores."""
    config = replace(config, threads=config.threads or max(count_cores() // ranks, 1))
    backend = open_backend(config)
    if backend.is_cuda and ":" not in config.device:
        import torch

        return open_backend(replace(config, device=f"cuda:{rank % torch.cuda.device_count()}"))
    return backend


def imitating(backend: Backend, target: Target) -> Backend:
    """Return a back end that lowers as the GPU `target` would, in the memory of `backend`. It cannot run."""
    from ringlet.backends.common.backend import place_of
    from ringlet.backends.triton.backend import TritonBackend

    name = f"{backend.info.name} as {target.name}"
    return TritonBackend.absent(target).with_device(place=place_of(backend), name=name, config=backend.config)


_stand_ins: list[tuple["torch.device", KernelBackend]] = []


def backend_of(place: "torch.device") -> KernelBackend:
    """Return the back end that serves `ringlet.ops` for tensors in `place`."""
    import torch

    if _stand_ins and _stand_ins[-1][0] == place:
        return _stand_ins[-1][1]
    if place.type == "cpu":  # Keep to PyTorch's thread limit, which is 1 in a DataLoader's worker.
        return _opened("cpu", min(_opened("cpu").device.processors, torch.get_num_threads()))
    if place.type == "cuda":
        return _opened(str(place))
    from ringlet.backends.reference.backend import REFERENCE

    return REFERENCE.with_device(place=place)


def library_at(place: "torch.device") -> "Library":
    return _library(backend_of(place))


def library_of(x: "torch.Tensor") -> "Library":
    return library_at(x.device)


def has_library(backend: Backend) -> bool:
    """Tell whether a back end can serve `ringlet.ops`: whether its kernels can read PyTorch's tensors."""
    from ringlet.backends.common.backend import TorchBackend

    return isinstance(backend, TorchBackend | CpuBackend)


@contextmanager
def standing_in(backend: Backend) -> Iterator[None]:
    """Make `backend_of` return `backend` for a while, such as Triton's interpreter for CPU tensors."""
    from ringlet.backends.common.backend import place_of

    _stand_ins.append((place_of(backend), cast(KernelBackend, backend)))
    try:
        yield
    finally:
        _stand_ins.pop()


@cache
def _opened(device: str, threads: int | None = None) -> KernelBackend:
    return cast(KernelBackend, open_backend(EngineConfig.parse(device=device, threads=threads)))


@cache
def _library(backend: KernelBackend) -> "Library":
    """Import the kernels only here, so that a CPU needs no Triton and a GPU does not wait for LLVM."""
    from ringlet.backends.reference.library import Library
    from ringlet.backends.triton.backend import TritonBackend

    if isinstance(backend, TritonBackend):
        from ringlet.backends.triton.library import TritonLibrary

        return TritonLibrary(backend)
    if isinstance(backend, CpuBackend):
        from ringlet.backends.cpu.library import CpuLibrary

        return CpuLibrary(backend)
    return Library(backend)
