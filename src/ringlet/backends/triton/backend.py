"""The Triton back end. Off a GPU it serves Triton's interpreter, and compiles for cards that are absent."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from ringlet.backends.base import Bindings, DeviceInfo, Launch
from ringlet.backends.common.backend import Repacker, TorchBackend
from ringlet.backends.common.context import Store
from ringlet.backends.common.device import HOST, Device
from ringlet.backends.common.kernel_backend import link_around_host_calls
from ringlet.backends.common.targets import Target
from ringlet.backends.cpu.backend import CpuBackend
from ringlet.backends.cpu.core.context import Store as HostStore
from ringlet.backends.triton.core import capture_lock, lowers
from ringlet.backends.triton.core.operands import Operand
from ringlet.backends.triton.core.startup import start_triton
from ringlet.backends.triton.discovery import find_gpu
from ringlet.backends.triton.matmul import loading
from ringlet.backends.triton.matmul.policy import Method, choose
from ringlet.config import HORIZONTAL_FUSION, EngineConfig
from ringlet.graph.ir import Graph, Node
from ringlet.graph.ops.base import Layout
from ringlet.quant import Coding, Packed, WeightType
from ringlet.weights import Matrix


class TritonBackend(TorchBackend):
    lowerings = lowers
    repacker: ClassVar[Repacker] = loading

    @classmethod
    def open(cls, config: EngineConfig) -> Self | None:
        if not (gpu := find_gpu(config.device)):
            return None
        start_triton()
        return cls(replace(gpu, config=config))

    @classmethod
    def absent(cls, target: Target) -> Self:
        """Simulate a GPU target in the CPU's memory. Its launches can be bound and compiled, but not run."""
        facts = target.processors, target.shared_memory, target.capability >= 90
        return cls(Device(HOST.place, target.name, *facts, target))

    @cached_property
    def info(self) -> DeviceInfo:
        info = DeviceInfo(
            self.device.name, is_accelerator=True, is_async=True, offloads_experts=True, counts_accepted=True
        )
        if not self.is_cuda:
            return info._replace(is_emulated=True)
        card = torch.cuda.get_device_properties(self.device.place)
        # An AMD APU also calls itself integrated, but has a part of the memory set aside.
        integrated = bool(card.is_integrated) and torch.version.hip is None
        return info._replace(
            shares_host_memory=False,
            is_integrated=integrated,
            prefill_sizes=(2048, 512, 128),
            has_timeline=True,
            memory_id="" if integrated else str(card.uuid),
        )

    @property
    def kernel_variant(self) -> str:
        return f"with the choices of {self.device.target.name}"

    def host(self) -> CpuBackend:
        return CpuBackend.open(self.config)

    def free_memory(self) -> int:
        if not self.is_cuda:
            return super().free_memory()
        place = self.device.place
        free, total = torch.cuda.mem_get_info(place)
        if self.info.is_integrated:  # CUDA counts the page cache as used, though the system gives it back.
            free = super().free_memory()
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(place))
        return min(free + torch.cuda.memory_reserved(place), allowed) - torch.cuda.memory_allocated(place)

    def typed_view(self, place: Tensor, layout: Layout) -> Tensor | Operand:
        return place if layout in (Layout.DENSE, Layout.ROUTES) else Operand.of(place, layout, self.device)

    def can_stream(self, matrix: Matrix) -> bool:
        """Base 3 packs several weights into a number, whose bits do not survive a change of order."""
        return matrix.type.coding != Coding.TRITS

    def staging_bytes(self, layers: Sequence[Sequence[Matrix]]) -> int:
        from ringlet.backends.triton.offload.streaming import staging_bytes

        return staging_bytes(layers)

    def stream_from_host(
        self, store: Store, layers: Sequence[Sequence[Matrix]], host_store: HostStore
    ) -> None:
        from ringlet.backends.triton.offload.streaming import stream_from_host

        stream_from_host(store, layers, host_store, self.device)

    def replace_rows(self, store: Store, matrix: Matrix, rows: np.ndarray, source: Packed) -> None:
        fresh = loading.make_resident(passing := self.new_store(), Matrix((source,)))
        indices = passing.constant(rows)
        for plane, values in zip(loading.make_resident(store, matrix), fresh, strict=True):
            if plane is not None and values is not None:
                plane.view(torch.uint8)[indices] = values.view(torch.uint8)

    def lower(self, graph: Graph, bindings: Bindings) -> list[tuple[Node, Launch]]:
        from ringlet.backends.triton.offload.streaming import with_fetches

        launches = list(with_fetches(bindings.store, super().lower(graph, bindings)))
        if bindings.batch.bucket.rows > 1 or HORIZONTAL_FUSION in self.config.no_fuse:
            return launches
        from ringlet.backends.triton.horizontal import fuse_launches
        from ringlet.backends.triton.prefetching import with_prefetches

        return list(with_prefetches(list(fuse_launches(graph, launches, self.device)), self.device))

    def link(self, launches: Sequence[Launch], store: Store) -> Callable[[], object]:
        from ringlet.backends.triton.offload.mailbox import Relay, Request

        step, requests = self._capture(launches, store), [x for x in launches if isinstance(x, Request)]
        return Relay(step, requests, self.synchronize) if requests else step

    def _capture(self, launches: Sequence[Launch], store: Store) -> Launch:
        if not self.is_cuda:
            return super().link(launches, store)
        from ringlet.backends.triton.core.cuda_graph import capture
        from ringlet.backends.triton.offload.streaming import pin_for

        pin_for(launches, store)
        return link_around_host_calls(launches, partial(capture, place=self.device.place))

    def compile_kernels(self, launches: Sequence[Launch]) -> None:
        if self.is_cuda:
            from ringlet.backends.triton.core.compiler import compile_all

            compile_all(launches)

    def synchronize(self) -> None:
        if self.is_cuda:
            with capture_lock:
                torch.cuda.synchronize(self.device.place)

    def release_memory(self) -> None:
        with capture_lock:
            torch.cuda.empty_cache()

    def count_accepted(self, drafts: Any, sampled: Any, count: Any) -> None:
        count.copy_(1 + (drafts == sampled).cumprod(0).sum())

    def verify_sizes(self, kind: WeightType, max_rows: int, block: int = 1) -> list[int]:
        """Return `max_rows`, and each of 8, 4 and 2 that is cheaper than the next larger size kept."""
        sizes = [max_rows]
        for rows in 8, 4, 2:
            if self._verify_cost(kind, rows, block) < self._verify_cost(kind, sizes[0], block):
                sizes.insert(0, rows)
        return sizes

    def verify_costs(self, kind: WeightType, max_rows: int, block: int = 1) -> list[float]:
        sizes = self.verify_sizes(kind, max_rows, block)
        padded = (min(n for n in sizes if n >= rows) for rows in range(max_rows + 1))
        return [self._verify_cost(kind, rows, block) for rows in padded]

    def _verify_cost(self, kind: WeightType, rows: int, block: int) -> float:
        """Estimate the decode steps that verifying `rows` costs. The figures are an H100's, and err high."""
        match choose(self.device, kind, rows, 1 << 12, 1 << 12, block).method:
            case Method.INT8:
                return 1.7 if rows <= 8 else 2.15
            case Method.DP4A:
                return 1.25 + 0.32 * rows / min(kind.bits_per_weight, 4.5)
        return 2.45 * max(2.25 / kind.bits_per_weight, 1)
