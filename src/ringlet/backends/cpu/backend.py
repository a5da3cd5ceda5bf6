"""The CPU back end. It needs no PyTorch, and loads LLVM only when a kernel is wanted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Self

import numpy as np

from ringlet.backends.base import Fill, Launch
from ringlet.backends.common.kernel_backend import KernelBackend, link_around_host_calls, out_of_memory
from ringlet.backends.cpu.buffers import NumpyBuffers
from ringlet.backends.cpu.core import lowers
from ringlet.backends.cpu.core.context import Device, Store
from ringlet.backends.cpu.matmul.layout import placeholder
from ringlet.config import KernelConfig
from ringlet.graph.memory import Place
from ringlet.host import count_cores
from ringlet.quant import WeightType
from ringlet.quant.arrays import Array
from ringlet.weights import Matrix

LIMITS = "ringlet.backends.common.limits"  # Only benchmarks ask for these, which PyTorch measures.


@dataclass(frozen=True)
class CpuBackend(NumpyBuffers, KernelBackend):
    device: Device
    lowerings = lowers

    @classmethod
    def open(cls, config: KernelConfig) -> Self:
        return cls(Device(config.threads or count_cores(), config))

    @property
    def kernel_variant(self) -> str:
        from ringlet.backends.cpu.core.isa import ISA

        return ISA.name

    def new_store(self, scratch_bytes: int = 0) -> Store:
        store = Store(self.device)
        store.scratch((-(-scratch_bytes // 4),))
        return store

    def load_matrix(self, store: Store, matrix: Matrix, advance: Callable[[int], None]) -> None:
        from ringlet.backends.cpu.matmul.loading import make_resident

        make_resident(store, matrix, advance)

    def reserve_matrices(self, store: Store, matrices: Iterable[Matrix]) -> list[Fill]:
        from ringlet.backends.cpu.matmul.loading import reserve

        return reserve(store, matrices)

    def without_memory(self, matrices: Iterable[Matrix]) -> tuple[Self, Store]:
        """Return this very back end, since memory that is never written costs nothing."""
        store = self.new_store()
        for matrix in matrices:
            store.keep(matrix, partial(placeholder, matrix.type))
        return self, store

    def view(self, arena: Any, place: Place) -> Array:
        return np.ndarray(
            (place.rows, place.width), np.float32, arena, 4 * place.start, (4 * place.stride, 4)
        )

    def link(self, launches: Sequence[Launch], store: Store) -> Callable[[], object]:
        from ringlet.backends.cpu.core.threads import LaunchTable

        return link_around_host_calls(launches, lambda some: LaunchTable(some, store).run)

    def compile_kernels(self, launches: Sequence[Launch]) -> None:
        from ringlet.backends.cpu.core.launch import CpuLaunch
        from ringlet.backends.cpu.core.machine_code import entry_points

        entry_points(launch.variant for launch in launches if isinstance(launch, CpuLaunch))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise out_of_memory(self.device.name) from error

    def copy_bandwidth(self) -> float:
        return float(import_module(LIMITS).copy_bandwidth(self.device.place))

    def matrix_rate(self) -> float:
        return float(import_module(LIMITS).matrix_rate(self.device.place))

    def verify_costs(self, kind: WeightType, max_rows: int, block: int = 1) -> list[float]:
        """Estimate a fixed cost plus one per tile of rows, since verifying is compute-bound on a CPU."""
        from ringlet.backends.cpu.core.isa import ISA

        tile = ISA.depth * (0.15 if "VNNI" in ISA.name else 0.3) * max(4.5 / kind.bits_per_weight, 1)
        return [0.5 + -(-rows // ISA.depth) * tile for rows in range(max_rows + 1)]
