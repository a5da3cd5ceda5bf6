"""The base of the back ends whose buffers are PyTorch tensors."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from ringlet import host
from ringlet.backends.base import Backend, Batch, Bindings, Bucket, DeviceInfo, Launch
from ringlet.backends.common import limits
from ringlet.backends.common.buffers import TorchBuffers
from ringlet.backends.common.context import Context, Store
from ringlet.backends.common.device import HOST
from ringlet.backends.common.host_call import HostLaunch
from ringlet.backends.common.lowering import Lowerings
from ringlet.config import KernelConfig
from ringlet.errors import DeviceError
from ringlet.graph.ir import Graph, Node
from ringlet.graph.memory import Needs, Place
from ringlet.graph.ops.base import Layout
from ringlet.quant import DType, Packed, WeightType
from ringlet.weights import Matrix

META = torch.device("meta")


class Repacker(Hashable, Protocol):
    """A back end's `matmul/layout.py`, which repacks weights into their resident layout and back."""

    def repack(self, packed: Packed) -> Sequence[Any]: ...

    def make_resident(
        self, store: Store, matrix: Matrix, advance: Callable[[int], None] = ...
    ) -> Sequence[Any]: ...

    def restore_rows(self, planes: Sequence[Any], kind: WeightType, width: int, rows: slice) -> Packed: ...


class TorchBackend(TorchBuffers, Backend):
    """A back end on tensors. A subclass sets `lowerings`, and may override `link` to beat a Python loop."""

    lowerings: ClassVar[Lowerings]
    repacker: ClassVar[Repacker | None] = None  # If None, kernels read weights from the file's mmap.

    @property
    def info(self) -> DeviceInfo:
        return DeviceInfo(self.device.name)

    @property
    def config(self) -> KernelConfig:
        return self.device.config

    @property
    def kernel_variant(self) -> str:
        """The instruction set or GPU target that the kernels are built for, for reports."""
        return "PyTorch"

    def configured(self, config: KernelConfig) -> Self:
        return self.with_device(config=config)

    def with_device(self, **facts: Any) -> Self:
        return replace(self, device=replace(self.device, **facts))

    def needs(self, node: Node, rows: int) -> Needs:
        needs = self.lowerings.of(node.op, self.device).needs
        return needs(node.op, rows, self.device) if needs else Needs()

    def free_memory(self) -> int:
        return host.free_memory()

    def new_store(self, scratch_bytes: int = 0) -> Store:
        store = Store(self.device)
        store.scratch(((scratch_bytes,), torch.uint8))
        return store

    def load_matrix(self, store: Store, matrix: Matrix, advance: Callable[[int], None]) -> None:
        if self.repacker:
            self.repacker.make_resident(store, matrix, advance)

    def view(self, arena: Any, place: Place) -> Tensor:
        values: Tensor = arena[place.start : place.stop]
        return values.as_strided((place.rows, place.width), (place.stride, 1))

    def typed_view(self, place: Any, layout: Layout) -> Any:
        """Return a value as its producer and its readers both see it. By default that is its fp32 place."""
        return place

    def lower(self, graph: Graph, bindings: Bindings) -> list[tuple[Node, Launch]]:
        b, launches = bindings, list[tuple[Node, Launch]]()
        context = Context(self.device, b.store, b.batch, b.caches, b.sampling, b.offloads)
        view = cache(lambda value: self.typed_view(b.values[value], value.type.layout))
        for node in graph.schedule():
            if not node.is_view:
                lower = self.lowerings.of(node.op, self.device).lower
                bound = lower(node.op, context, [*map(view, node.inputs)], [*map(view, node.outputs)])
                launches += [(node, launch) for launch in bound]
        return launches

    def link(self, launches: Sequence[Launch], store: Store) -> Callable[[], object]:
        return partial(run_each, launches)

    def dry_run(self, graph: Graph, bucket: Bucket) -> list[tuple[Node, Launch]]:
        meta = self.with_device(place=META)
        store = meta.new_store()
        for matrix in (matrix for op in graph.ops() for matrix in op.matrices()):
            if self.repacker:
                make = partial(_meta_weights, self.repacker, matrix.type, matrix.rows, matrix.width)
                store.keep(matrix, make)
        values = {v: meta.alloc((bucket.rows, v.width), DType.F32) for v in (*graph.inputs, *graph.producer)}
        caches = {
            name: [meta.alloc((1, *shape), state.dtype) for shape in state.shapes]
            for name, state in graph.states().items()
        }
        batch = Batch(bucket, meta, max_pages=1, latest=meta.alloc((1,), DType.I32))
        return meta.lower(graph, Bindings(store, batch, values, caches))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            with torch.cuda.device(self.device.place) if self.is_cuda else nullcontext():
                yield
        except (RuntimeError, MemoryError) as error:
            on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
            if not (on_host or isinstance(error, torch.OutOfMemoryError)):
                raise
            name = HOST.name if on_host else self.device.name
            raise DeviceError(
                f"The {name} ran out of memory; close other programs, or ask for a smaller context (-c)."
            ) from error

    def copy_bandwidth(self) -> float:
        return limits.copy_bandwidth(self.device.place)

    def matrix_rate(self) -> float:
        return limits.matrix_rate(self.device.place)


def run_each(launches: Iterable[Launch]) -> None:
    for launch in launches:
        launch()


def link_around_host_calls(launches: Sequence[Launch], link: Callable[[list[Launch]], Launch]) -> Launch:
    """Link each run of launches between two host calls, which must stay in Python."""
    runs: list[Launch] = []
    for on_host, group in groupby(launches, lambda launch: isinstance(launch, HostLaunch)):
        run = list(group)
        runs += run if on_host else [link(run)]
    return runs[0] if len(runs) == 1 else partial(run_each, runs)


@cache
def _meta_weights(repacker: Repacker, kind: WeightType, rows: int, width: int) -> Sequence[Any]:
    blocks = torch.empty(rows, kind.nbytes(width), dtype=torch.uint8, device=META)
    return repacker.repack(Packed(kind, blocks))
