"""What the engine asks of the processes that hold all pipeline stages but the last."""

from collections.abc import Callable
from typing import Protocol

from ringlet.backends.base import Backend, Buffer
from ringlet.config import EngineConfig
from ringlet.engine.core.scheduler import SchedulerOutput
from ringlet.engine.planning.budget import Budget
from ringlet.engine.planning.plan import Plan
from ringlet.weights import WeightFile


class PipelineGroup(Protocol):
    size: int  # the number of stages, the engine's own included

    def place(self, file: WeightFile, backend: Backend, config: EngineConfig) -> tuple[Plan, Budget]:
        """Divide the layers and the memory, and tell the other processes to start loading."""

    def warm_up(self, host_states: int) -> None:
        """Tell the other processes to start compiling."""

    def wait(self) -> None:
        """Wait until the other processes have done what they were told."""

    def pull(
        self, schedule: Callable[[int], SchedulerOutput | None]
    ) -> tuple[SchedulerOutput | None, Buffer | None]:
        """Send steps until each stage has one. Return the oldest, with its residual stream."""

    def forget(self) -> None:
        """Drop the steps that are still in flight."""

    def unload(self) -> None: ...
