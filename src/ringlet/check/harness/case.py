"""The base of all cases: some work for the kernels, and the same work in float64 as a reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from ringlet.backends.base import Backend
from ringlet.backends.common.backend import TorchBackend
from ringlet.backends.common.targets import TARGETS
from ringlet.backends.registry import standing_in
from ringlet.check.harness.watch import withheld_launches

FP32, FP16, BF16, INT8 = 1e-5, 3e-3, 2e-2, 2e-2  # the relative error allowed with such operands
# A case keeps these options, whatever the environment variables say.
OWN_OPTIONS: dict[str, Any] = {"cache_type_k": None, "cache_type_v": None, "no_fuse": frozenset()}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the relative L2 error of the worst row, or NaN if any value is NaN."""
    difference = (actual.cpu().double() - expected).norm(dim=-1)
    return float((difference / expected.norm(dim=-1).clamp(min=1e-30)).max())


@dataclass(kw_only=True)
class Case(ABC):
    tolerance: float = FP32
    target: str | None = None  # the GPU target whose kernel choices the case takes, on any device
    settings: dict[str, Any] = field(default_factory=dict)
    int8_tolerance: float = INT8  # the tolerance on a device that rounds the operands to int8
    demanding: bool = False  # The case gives its kernels their largest tiles.
    repeats: bool = False  # The case only adds a weight type to kernels that other cases cover.
    gpu_only: bool = False  # The case is too large for the interpreter.
    offloads: bool = False  # The case is for back ends that keep experts in host memory.
    memory: int = 0  # bytes that the GPU must have free, if that is in doubt

    @abstractmethod
    def run(self, backend: Backend, *, eagerly: bool = False) -> Tensor: ...

    @abstractmethod
    def reference(self) -> Tensor: ...

    @cached_property
    def expected(self) -> Tensor:
        return self.reference().double()

    def adjusted(self, backend: Backend) -> Backend:
        if self.target and isinstance(backend, TorchBackend):
            backend = replace(backend, device=backend.device.imitating(TARGETS[self.target]))
        return backend.configured(replace(backend.config, **OWN_OPTIONS | self.settings))

    def launches(self, backend: Backend) -> list[Any]:
        """Return the case's launches, bound but not run."""
        with withheld_launches() as withheld:
            self.run(backend, eagerly=True)
        return withheld


@dataclass
class CallCase(Case):
    """A case that calls a function, which puts its own tensors on the device and runs kernels eagerly."""

    call: Callable[[Backend], Tensor]
    exact: Callable[[], Tensor]
    is_public: bool = True  # The function calls `ringlet.ops`, which not every back end serves.

    def run(self, backend: Backend, *, eagerly: bool = False) -> Tensor:
        with standing_in(backend := self.adjusted(backend)):
            return self.call(backend)

    def reference(self) -> Tensor:
        return self.exact()
