"""The WebGPU back end."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Self, cast

from ringlet.backends.base import DeviceInfo, Launch
from ringlet.backends.common.kernel_backend import KernelBackend, run_each
from ringlet.backends.cpu.backend import CpuBackend
from ringlet.backends.webgpu import limits
from ringlet.backends.webgpu.attention.rounding import round_in_attention
from ringlet.backends.webgpu.core import lowers
from ringlet.backends.webgpu.core.buffer import GpuBuffer
from ringlet.backends.webgpu.core.command import CommandTable, tabulate
from ringlet.backends.webgpu.core.context import Context, Store
from ringlet.backends.webgpu.core.launch import Dispatch
from ringlet.backends.webgpu.core.memory import GpuMemory
from ringlet.backends.webgpu.core.replay import Replay
from ringlet.backends.webgpu.matmul.weights import make_resident
from ringlet.graph.ir import Graph
from ringlet.graph.memory import Place
from ringlet.host import count_cores
from ringlet.quant import WeightType
from ringlet.weights import Matrix

MIN_REPLAYED = 32  # Fewer dispatches are encoded as they come, and share a submission with what follows.


@dataclass(frozen=True)
class WebGpuBackend(GpuMemory, KernelBackend):
    lowerings = lowers
    context_type = Context

    @property
    def info(self) -> DeviceInfo:
        has_own_memory = self.device.is_discrete or bool(self.config.webgpu_memory_mib)
        return DeviceInfo(
            self.device.name,
            is_accelerator=True,
            is_async=True,
            shares_host_memory=False,
            is_integrated=not has_own_memory,
            is_emulated=self.device.is_software,
            memory_id=self.device.name * self.device.is_discrete,
            largest_buffer=self.device.max_binding_bytes,
        )

    @property
    def kernel_variant(self) -> str:
        features = ", ".join(sorted(filter(self.device.uses, self.device.features))) or "no optional features"
        return f"WebGPU on {self.device.api} ({self.device.driver}) with {features}"

    def host(self) -> CpuBackend:
        return CpuBackend.open(self.config)

    def optimize(self, graph: Graph) -> Graph:
        graph = super().optimize(graph)
        return graph if "sink_into_formula" in self.config.no_fuse else round_in_attention(graph)

    def free_memory(self) -> int:
        return limits.free_memory(self.device)

    def new_store(self, scratch_bytes: int = 0) -> Store:
        return Store(self, scratch_bytes)

    def without_memory(self, matrices: Iterable[Matrix]) -> tuple[Self, Store]:
        dry = replace(self, is_dry=True)
        return dry, dry.new_store()

    def load_matrix(self, store: Store, matrix: Matrix, advance: Callable[[int], None]) -> None:
        make_resident(store, matrix, advance)

    def view(self, arena: Any, place: Place) -> GpuBuffer:
        return GpuBuffer(arena.memory, (place.rows, place.width), arena.dtype, place.start, place.stride)

    def link(self, launches: Sequence[Launch], store: Store) -> Callable[[], object]:
        """Compile the launches, and list once the commands of those whose work never changes."""
        shaders = {launch.shader() for launch in launches if isinstance(launch, Dispatch)}
        with ThreadPoolExecutor(count_cores()) as pool:
            list(pool.map(lambda shader: self.queue.pipeline(*shader), shaders))
        calls: list[Launch] = []
        for is_fixed, group in groupby(launches, _is_fixed):
            run = cast(list[Dispatch], [*group])
            calls += [self._link_fixed(run)] if is_fixed else run
        return partial(run_each, calls)

    def _link_fixed(self, launches: Sequence[Dispatch]) -> Launch:
        commands = [command for launch in launches for command in launch.commands()]
        tables = tabulate(commands, self.device.submission_operations)
        return (
            Replay(self.queue, tables, ahead=self.device.api != "Metal")
            if len(commands) >= MIN_REPLAYED
            else partial(self.queue.dispatch, tables)
        )

    def device_timer(self, launches: Sequence[Launch]) -> Callable[[], list[float]] | None:
        runs = [CommandTable(launch.commands()) for launch in launches if isinstance(launch, Dispatch)]
        return (
            partial(self.queue.time, runs)
            if self.queue.can_time(runs) and len(runs) == len(launches)
            else None
        )

    def synchronize(self) -> None:
        self.queue.wait()

    def release_memory(self) -> None:
        self.queue.wait()

    def verify_sizes(self, kind: WeightType, max_rows: int, block: int = 1) -> list[int]:
        return [*(rows for rows in (2, 4, 8) if rows < max_rows), max_rows]

    def verify_costs(self, kind: WeightType, max_rows: int, block: int = 1) -> list[float]:
        """Estimate a fixed cost, and one for each row that the one-token matmul takes."""
        sizes, per_row = self.verify_sizes(kind, max_rows), 0.2 if self.device.uses("int8") else 0.5
        return [1.1 + per_row * min(size for size in sizes if size >= rows) for rows in range(max_rows + 1)]

    def copy_bandwidth(self) -> float:
        return limits.copy_bandwidth(self)

    def matrix_rate(self) -> float:
        return limits.matrix_rate(self)


def _is_fixed(launch: Launch) -> bool:
    return isinstance(launch, Dispatch) and not callable(launch.operations)
