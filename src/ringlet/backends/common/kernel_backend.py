"""The base of the back ends that lower each op by a table. It imports no tensor library."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any, ClassVar, NamedTuple, Self

from ringlet import host
from ringlet.backends.base import Backend, Batch, Bindings, Bucket, DeviceInfo, HostLaunch, Launch, Program
from ringlet.backends.common.lowering import Lowerings
from ringlet.backends.common.store import AnyContext, BaseContext
from ringlet.config import KernelConfig
from ringlet.errors import DeviceError
from ringlet.graph.ir import Graph, Node
from ringlet.graph.memory import Needs, Place
from ringlet.graph.ops.base import Layout
from ringlet.quant import DType
from ringlet.weights import Matrix


class Unlinked(NamedTuple):
    backend: "KernelBackend"
    launches: list[Launch]
    link: Callable[[], Launch]  # It does its work only once.


_unlinked = ContextVar[list[Unlinked] | None]("unlinked", default=None)  # set by `compiling_together`


class KernelBackend(Backend):
    """A subclass is a frozen dataclass that sets `lowerings`. Its own `link` may beat a Python loop."""

    lowerings: ClassVar[Lowerings]
    context_type: ClassVar[type[AnyContext]] = BaseContext
    device: Any  # a frozen dataclass of the facts that lowerings read, with a `name` and a `config`

    @property
    def info(self) -> DeviceInfo:
        return DeviceInfo(self.device.name)

    @property
    def config(self) -> KernelConfig:
        config: KernelConfig = self.device.config
        return config

    def configured(self, config: KernelConfig) -> Self:
        return self.with_device(config=config)

    def with_device(self, **facts: Any) -> Self:
        return replace(self, device=replace(self.device, **facts))  # type: ignore[type-var]

    def needs(self, node: Node, rows: int) -> Needs:
        needs = self.lowerings.of(node.op, self.device).needs
        return needs(node.op, rows, self.device) if needs else Needs()

    def free_memory(self) -> int:
        return host.free_memory()

    def typed_view(self, place: Any, layout: Layout) -> Any:
        """Return a value as its producer and its readers both see it. By default that is its fp32 place."""
        return place

    def lower(self, graph: Graph, bindings: Bindings) -> list[tuple[Node, Launch]]:
        b, launches = bindings, list[tuple[Node, Launch]]()
        context = self.context_type(self.device, b.store, b.batch, b.caches, b.sampling, b.offloads)
        view = cache(lambda value: self.typed_view(b.values[value], value.type.layout))
        for node in graph.schedule():
            if not node.is_view:
                lower = self.lowerings.of(node.op, self.device).lower
                bound = lower(node.op, context, [*map(view, node.inputs)], [*map(view, node.outputs)])
                launches += [(node, launch) for launch in bound]
        return launches

    def link(self, launches: Sequence[Launch], store: Any) -> Callable[[], object]:
        return partial(run_each, launches)

    def compile_kernels(self, launches: Sequence[Launch]) -> None:
        """Compile, in parallel, the kernels of launches that are about to be linked."""

    def compile(self, graph: Graph, bindings: Bindings) -> Program:
        if (unlinked := _unlinked.get()) is None:
            return super().compile(graph, bindings)
        lowered = self.lower(graph, bindings)
        launches = [launch for _, launch in lowered]
        unlinked.append(Unlinked(self, launches, link := cache(partial(self.link, launches, bindings.store))))
        return Program(lambda: link()(), graph, bindings, lowered)

    @contextmanager
    def compiling_together(self) -> Iterator[None]:
        """This takes in the programs of every stage, whatever its back end."""
        token = _unlinked.set(programs := list[Unlinked]())
        try:
            yield
        finally:
            _unlinked.reset(token)
        for backend in {id(each.backend): each.backend for each in programs}.values():
            own = [each for each in programs if each.backend is backend]
            with backend.in_use():
                backend.compile_kernels([launch for each in own for launch in each.launches])
                for each in own:
                    each.link()

    @abstractmethod
    def without_memory(self, matrices: Iterable[Matrix]) -> tuple[Self, Any]:
        """Return a back end whose buffers cost nothing, and a store with placeholders for `matrices`."""

    def dry_run(self, graph: Graph, bucket: Bucket) -> list[tuple[Node, Launch]]:
        dry, store = self.without_memory(matrix for op in graph.ops() for matrix in op.matrices())
        places = {v: Place(0, bucket.rows, v.width, v.width) for v in (*graph.inputs, *graph.producer)}
        arena = dry.alloc((max(place.stop for place in places.values()),), DType.F32)
        values = {value: dry.view(arena, place) for value, place in places.items()}
        caches = {
            name: [dry.alloc((1, *shape), state.dtype) for shape in state.shapes]
            for name, state in graph.states().items()
        }
        batch = Batch(bucket, dry, max_pages=1, latest=dry.alloc((1,), DType.I32))
        return dry.lower(graph, Bindings(store, batch, values, caches))


def out_of_memory(name: str) -> DeviceError:
    return DeviceError(
        f"The {name} ran out of memory; close other programs, or ask for a smaller context (-c)."
    )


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
