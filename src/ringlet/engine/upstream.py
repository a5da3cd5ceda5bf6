"""What the engine asks of other processes that hold all stages but the last."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ringlet.device import Device
from ringlet.engine.budget import Budget
from ringlet.engine.plan import Plan
from ringlet.engine.scheduler import Step
from ringlet.weights import WeightFile


class Upstream(Protocol):
    size: int  # stages, the last one too

    def place(
        self, file: WeightFile, device: Device, context: int | None, sequences: int | None
    ) -> tuple[Plan, Budget]:
        """And has them start loading."""

    def warm_up(self, host_states: int) -> None:
        """Has them start that."""

    def wait(self) -> None:
        """Until they have done what they were told."""

    def pull(self, schedule: Callable[[int], Step | None]) -> tuple[Step | None, Tensor | None]:
        """Sends them steps until each stage has one. Returns the oldest, with their residual stream."""

    def forget(self) -> None:
        """The steps that they still have."""

    def unload(self) -> None: ...
