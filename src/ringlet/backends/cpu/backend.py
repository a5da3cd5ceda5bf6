"""The CPU back end. It imports Numba only when a kernel is wanted, so a GPU need not wait for that."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Self

from ringlet.backends.base import Launch
from ringlet.backends.common.backend import Repacker, TorchBackend, link_around_host_calls
from ringlet.backends.common.context import Store
from ringlet.backends.common.device import HOST
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.matmul import layout
from ringlet.config import KernelConfig
from ringlet.host import count_cores
from ringlet.quant import WeightType


class CpuBackend(TorchBackend):
    lowerings = lowers
    repacker: ClassVar[Repacker] = layout

    @classmethod
    def open(cls, config: KernelConfig) -> Self:
        return cls(replace(HOST, processors=config.threads or count_cores(), config=config))

    @property
    def kernel_variant(self) -> str:
        from ringlet.backends.cpu.core.isa import ISA

        return ISA.name

    def link(self, launches: Sequence[Launch], store: Store) -> Callable[[], object]:
        from ringlet.backends.cpu.core.threads import LaunchTable

        return link_around_host_calls(launches, lambda some: LaunchTable(some, store).run)

    def verify_costs(self, kind: WeightType, max_rows: int) -> list[float]:
        """Estimate a fixed cost plus one per tile of rows, since verifying is compute-bound on a CPU."""
        from ringlet.backends.cpu.core.isa import ISA

        tile = ISA.depth * (0.15 if "VNNI" in ISA.name else 0.3) * max(4.5 / kind.bits_per_weight, 1)
        return [0.5 + -(-rows // ISA.depth) * tile for rows in range(max_rows + 1)]
