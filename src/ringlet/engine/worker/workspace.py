"""One stage's memory on its device: weights, the KV cache, recurrent states and arenas."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ringlet.backends.base import Backend, Batch, Bindings, Bucket, Buffer, Program, SamplingTable
from ringlet.engine.kv_cache.prefix_cache import Copy, CopyKind
from ringlet.engine.planning.buckets import bucket_for, max_head_rows
from ringlet.engine.planning.budget import Budget
from ringlet.engine.planning.host_cache import PAGES_AT_ONCE
from ringlet.engine.planning.plan import Stage
from ringlet.engine.worker.expert_cache import ExpertCaches
from ringlet.engine.worker.lora_scales import LoraScales
from ringlet.engine.worker.weight_loader import WeightLoader
from ringlet.graph.ir import Graph, Value
from ringlet.graph.memory import plan_memory
from ringlet.graph.offload import Offload
from ringlet.graph.ops.base import Op
from ringlet.graph.ops.state import StateSpec, count_pages
from ringlet.quant import DType
from ringlet.weights import WeightFile


class Plane(NamedTuple):
    """One of a layer's cache buffers. `pool` is `[pages or slots, *shape]`."""

    backend: Backend
    pool: Buffer
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        """The bytes of one page, or of one slot."""
        return math.prod(self.shape) * self.dtype.itemsize


class Workspace:
    def __init__(self, stage: Stage, budget: Budget, file: WeightFile, host: "Workspace | None") -> None:
        """Load the stage's weights and allocate its caches. `host` runs its offloaded experts."""
        self.stage, self.backend, self._host = stage, stage.backend, host
        self._slots, self._pages, self._max_pages = budget.slots, budget.pages, count_pages(budget.context)
        self._swa_pages = budget.swa_pages if stage.window else 0
        self._host_pools: dict[tuple[CopyKind, int], list[Buffer]] = {}
        backend = self.backend
        with backend.in_use():
            # The scratch starts at full size, because earlier launches would keep outgrown buffers alive.
            self._store = backend.new_store(stage.scratch_bytes(budget.slots, budget.prefill_tokens))
            self.weights = WeightLoader(stage, self._store, file)
            if not stage.offloads:  # Offloaded experts load beside the next stage and the first programs.
                self.weights.finish()
            if host and stage.streamed:
                backend.stream_from_host(self._store, stage.streamed, host._store)
            self.expert_caches = ExpertCaches(stage.expert_caches, backend, self._store)
            # These are never cleared, so a CPU commits a page or a slot only when a sequence first writes it.
            slots = budget.slots + stage.spare_slots
            counts = {"page": budget.pages, "swa_page": budget.swa_pages, "state": slots}
            self.caches: dict[str, list[Buffer]] = {}
            for name, state in stage.states.items():
                count = counts[self.kind(state)]
                self.caches[name] = [backend.alloc((count, *shape), state.dtype) for shape in state.shapes]
            sizes = stage.arena_sizes(budget.slots, budget.prefill_tokens)
            self._arenas = {graph: backend.alloc((size,), DType.F32) for graph, size in sizes.items()}
            self.latest = backend.constant(np.zeros(budget.draft_slots.stop, np.int32))
        rows = max(bucket_for(budget.slots, budget.prefill_tokens).rows, max_head_rows(budget.slots))
        self.lora_scales = LoraScales(backend, [adapter.scale for adapter in file.adapters], rows)

    def compile(
        self,
        graph: Graph,
        bucket: Bucket,
        *,
        arena: Graph | None = None,
        sampling: SamplingTable | None = None,
    ) -> Program:
        """Plan a graph's memory and compile it. One that is not the stage's own borrows another's `arena`."""
        values = self._place(graph, bucket, arena or graph) | self.lora_scales.bind(graph, bucket.rows)
        return self.compile_over(graph, bucket, values, sampling=sampling)

    def compile_over(
        self,
        graph: Graph,
        bucket: Bucket,
        values: Mapping[Value, Buffer],
        *,
        sampling: SamplingTable | None = None,
    ) -> Program:
        """Compile a graph whose values already have buffers, such as a part of another program."""
        batch = Batch(
            bucket, self.backend, max_pages=self._max_pages, latest=self.latest, swa_pages=self._swa_pages
        )
        offloaded = [op for op in graph.ops() if isinstance(op, Offload)]
        offloads = self._host.compile_offloads(offloaded, bucket) if self._host and offloaded else {}
        bindings = Bindings(self._store, batch, values, self.caches, sampling, offloads)
        return self.backend.compile(graph, bindings)

    def compile_offloads(self, ops: Sequence[Offload], bucket: Bucket) -> dict[Op, Program]:
        """Compile offloads on this host. They run one at a time, so they share one batch and one arena."""
        batch = Batch(bucket, self.backend, max_pages=0, latest=self.latest)
        places = {op: self._place(op.graph, bucket, self.stage.offloads[0]) for op in ops}
        return {op: self.backend.compile(op.graph, Bindings(self._store, batch, places[op])) for op in ops}

    def copy(self, copy: Copy) -> None:
        sources, targets = (self._entry(copy.kind, index) for index in (copy.source, copy.target))
        for source, target in zip(sources, targets, strict=True):
            self.backend.copy(source, target)

    def planes(self, kind: CopyKind) -> list[Plane]:
        return [
            Plane(self.backend, pool, shape, state.dtype)
            for state in self.stage.states.values()
            if self.kind(state) == kind
            for pool, shape in zip(self.caches[state.name], state.shapes, strict=True)
        ]

    def download(self, kind: CopyKind, index: int) -> list[Callable[[], np.ndarray]]:
        """Queue the download of one page or slot of every layer. One in host memory goes by the device."""
        reads = []
        for plane, source in zip(self.planes(kind), self._entry(kind, index), strict=True):
            if index >= (self._slots if kind == "state" else self._pages):
                self.backend.copy(source, source := self.backend.alloc(plane.shape, plane.dtype))
            reads.append(self.backend.download(source))
        return reads

    def pin_host_states(self, count: int) -> None:
        """Allocate the host's states now, because pinning one takes longer than a short prompt does."""
        with self.backend.in_use():
            for index in range(0 if self.backend.info.shares_host_memory else count):
                self._entry("state", self._slots + index)

    def _place(self, graph: Graph, bucket: Bucket, owner: Graph) -> dict[Value, Buffer]:
        """Give each value of `graph` its buffer in the arena of `owner`."""
        memory = plan_memory(graph, bucket.rows, self.backend.needs)
        if memory.size > len(self._arenas[owner]):  # A small bucket may reuse less memory than a large one.
            self._arenas[owner] = self.backend.alloc((memory.size,), DType.F32)
        arena = self._arenas[owner]
        return {value: self.backend.view(arena, place) for value, place in memory.places.items()}

    def kind(self, state: StateSpec) -> CopyKind:
        return "swa_page" if state.window and self._swa_pages else "page" if state.paged else "state"

    def _entry(self, kind: CopyKind, index: int) -> list[Buffer]:
        """Return one page or slot of every layer. Those past the device's are host memory, made lazily."""
        states = [state for state in self.stage.states.values() if self.kind(state) == kind]
        on_device, at_once = (self._slots, 1) if kind == "state" else (self._pages, PAGES_AT_ONCE)
        if index < on_device:
            return [pool[index] for state in states for pool in self.caches[state.name]]
        number, row = divmod(index - on_device, at_once)
        if (kind, number) not in self._host_pools:
            planes = [((at_once, *shape), state.dtype) for state in states for shape in state.shapes]
            self._host_pools[kind, number] = [self.backend.alloc(*plane, host=True) for plane in planes]
        return [pool[row] for pool in self._host_pools[kind, number]]
