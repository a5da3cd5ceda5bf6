"""A case: some work for the kernels, and the same work in float64."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from ringlet.check.watch import withheld_launches
from ringlet.device import Device, standing_in
from ringlet.targets import TARGETS

FP32, FP16, BF16, INT8 = 1e-5, 3e-3, 2e-2, 2e-2  # the relative error allowed with such operands
OWN_CACHE_TYPES: dict[str, Any] = {"cache_type_k": None, "cache_type_v": None}  # despite the variables


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Of the worst row. It is NaN if any value is."""
    difference = (actual.cpu().double() - expected).norm(dim=-1)
    return float((difference / expected.norm(dim=-1).clamp(min=1e-30)).max())


@dataclass(kw_only=True)
class Case(ABC):
    tolerance: float = FP32
    target: str | None = None  # whose choices it takes, on any device
    settings: dict[str, Any] = field(default_factory=dict)
    int8_tolerance: float = INT8  # where a device rounds to int8 what others keep in fp16
    demanding: bool = False  # it gives its kernels their largest tiles
    repeats: bool = False  # it takes one more type through kernels that other cases prove
    gpu_only: bool = False  # it is too large for the interpreter
    memory: int = 0  # bytes that the GPU must have free, if that is in doubt

    @abstractmethod
    def run(self, device: Device, *, eagerly: bool = False) -> Tensor: ...

    @abstractmethod
    def reference(self) -> Tensor: ...

    @cached_property
    def expected(self) -> Tensor:
        return self.reference().double()

    def adjusted(self, device: Device) -> Device:
        device = device.imitating(TARGETS[self.target]) if self.target else device
        return replace(device, settings=replace(device.settings, **OWN_CACHE_TYPES | self.settings))

    def launches(self, device: Device) -> list[Any]:
        """Bound, and never run."""
        with withheld_launches() as withheld:
            self.run(device, eagerly=True)
        return withheld


@dataclass
class CallCase(Case):
    """A call whose kernels run at once, on tensors that it puts on the device."""

    call: Callable[[Device], Tensor]
    exact: Callable[[], Tensor]

    def run(self, device: Device, *, eagerly: bool = False) -> Tensor:
        with standing_in(device := self.adjusted(device)):
            return self.call(device)

    def reference(self) -> Tensor:
        return self.exact()
