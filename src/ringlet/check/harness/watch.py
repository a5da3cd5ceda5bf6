"""Observes, withholds or corrupts launches by patching, so that no kernel needs a switch for it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.common.context import as_tensor
from ringlet.backends.cpu.core import context as cpu_context
from ringlet.backends.cpu.core.launch import CpuLaunch
from ringlet.backends.cpu.core.memory import allocate
from ringlet.backends.webgpu.core.buffer import GpuBuffer
from ringlet.backends.webgpu.core.launch import Dispatch
from ringlet.backends.webgpu.core.memory import GpuMemory
from ringlet.patching import replacing

# A watcher is called in place of each launch, with that launch and the function that would have run it.
Watcher = Callable[[Any, Callable[[], None]], None]


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    def diverted(run: Callable[[Any], None]) -> Callable[[Any], None]:
        return lambda launch: watcher(launch, lambda: run(launch))

    with ExitStack() as patches:
        kinds: list[Any] = [CpuLaunch, Dispatch]
        if find_spec("triton"):
            from ringlet.backends.triton.core.launch import BlasLaunch, KernelLaunch

            kinds += KernelLaunch, BlasLaunch
        for kind in kinds:
            patches.enter_context(replacing(kind, "__call__", diverted(kind.__call__)))
        yield


@contextmanager
def withheld_launches() -> Iterator[list[Any]]:
    """Collect launches in a list instead of running them."""
    withheld: list[Any] = []
    with watching(lambda launch, run: withheld.append(launch)):
        yield withheld


@contextmanager
def poisoning() -> Iterator[None]:
    """Fill new outputs and scratch with set bits, which are NaN in any float type.

    Memory that an allocator reuses may otherwise hold the right answer already, from the run before.
    """
    new_empty, alloc = Tensor.new_empty, GpuMemory.alloc

    def new_poisoned(*args: Any, **options: Any) -> Tensor:
        x = new_empty(*args, **options)
        x.view(-1).view(torch.uint8).fill_(0xFF)
        return x

    def poisoned_array(*args: Any) -> np.ndarray:
        x = allocate(*args)
        x.view(np.uint8).fill(0xFF)
        return x

    def poisoned_buffer(memory: GpuMemory, *args: Any) -> GpuBuffer:
        x = alloc(memory, *args)
        memory.queue.write(np.full(x.memory.size, 0xFF, np.uint8), x.memory, 0)
        return x

    with (
        replacing(Tensor, "new_empty", new_poisoned),
        replacing(cpu_context, "allocate", poisoned_array),
        replacing(GpuMemory, "alloc", poisoned_buffer),
    ):
        yield


def run_doubled(launch: Any, run: Callable[[], None]) -> bool:
    """Run a launch, double the floats that it changed, and return whether it changed any output.

    Integers may be indices, so they are halved instead. Bytes are codes under a float scale, and stay.
    """
    if not isinstance(launch, Dispatch):
        return _double_changes(list(_tensors(launch.args)), run)
    memory, buffers = GpuMemory(launch.queue, launch.device), launch.writable()
    copies = [memory.download(x)() for x in buffers]

    def run_on_copies() -> None:
        run()
        for copy, x in zip(copies, buffers, strict=True):
            copy[...] = memory.download(x)()

    doubled = _double_changes([*map(as_tensor, copies)], run_on_copies)
    for copy, x in zip(copies, buffers, strict=True):
        memory.upload(copy, x)
    return doubled


def _double_changes(arguments: list[Tensor], run: Callable[[], None]) -> bool:
    before = [x.clone() for x in arguments]
    run()
    if any(x.is_cuda for x in arguments):  # The launch may write pinned memory too.
        torch.cuda.synchronize()
    changes = [(x, (x != old) & ~x.isnan()) for x, old in zip(arguments, before, strict=True)]
    outputs = [(x, changed) for x, changed in changes if changed.any() and x.itemsize > 1]
    # All are read before any is written, since two arguments may be the same memory.
    spoiled = [torch.where(changed, 2 * x if x.is_floating_point() else x // 2, x) for x, changed in outputs]
    for (x, _), values in zip(outputs, spoiled, strict=True):
        x.copy_(values)
    return bool(outputs)


def _tensors(argument: object) -> Iterator[Tensor]:
    if isinstance(argument, Tensor) or (isinstance(argument, np.ndarray) and argument.flags.writeable):
        yield as_tensor(argument)
    elif isinstance(argument, tuple):
        for member in argument:
            yield from _tensors(member)
