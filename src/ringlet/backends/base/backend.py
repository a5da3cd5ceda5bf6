"""The interface of a back end."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ringlet.backends.base.batch import Bucket
from ringlet.backends.base.buffers import Buffer, BufferOps
from ringlet.backends.base.program import Bindings, Launch, Program
from ringlet.config import FUSION_RULES, KernelConfig
from ringlet.graph.fusion import RULES, fuse, set_cache_types
from ringlet.graph.ir import Graph, Node
from ringlet.graph.memory import Needs, Place
from ringlet.quant import Packed, WeightType
from ringlet.weights import Matrix

Fill = Callable[[Callable[[int], None]], None]  # It loads some matrices, and takes `load_matrix`'s `advance`.


class DeviceInfo(NamedTuple):
    name: str
    is_accelerator: bool = False  # Layers can be divided between it and its `host`.
    is_async: bool = False  # Work is queued, so the engine queues a step before it reads the last one.
    shares_host_memory: bool = True
    is_integrated: bool = False  # Its buffers are its own, but come out of the host's memory.
    is_emulated: bool = False  # An interpreter or a software driver runs a GPU's kernels on the CPU.
    prefill_sizes: tuple[int, ...] = (512, 128)  # useful prompt tokens per step, the best first
    has_timeline: bool = False  # PyTorch's profiler records its kernels.
    memory_id: str = ""  # Back ends of one machine with the same id compete for memory.
    largest_buffer: int = 1 << 62  # the most bytes of one buffer that a kernel can reach
    offloads_experts: bool = False  # Where memory is short, it is better to give `host` experts than layers.
    counts_accepted: bool = False  # It has `count_accepted`, and its kernels read lengths on the device.


class Backend(BufferOps):
    """A device, and the kernels for it. It keeps no state: a model's memory is in its store and buffers."""

    fusions: ClassVar[Sequence[str]] = tuple(RULES)  # the fusion rules that it can lower, in order
    default_cache_type: ClassVar[str] = "f16"

    @property
    @abstractmethod
    def info(self) -> DeviceInfo: ...

    @property
    @abstractmethod
    def config(self) -> KernelConfig: ...

    @property
    def kernel_variant(self) -> str:
        """The instruction set, GPU target or library that the kernels are built for, for reports."""
        return "PyTorch"

    @abstractmethod
    def configured(self, config: KernelConfig) -> Self:
        """Return this back end with other options."""

    def unfused(self) -> Self:
        """Return this back end with every fusion rule switched off."""
        return self.configured(replace(self.config, no_fuse=frozenset(FUSION_RULES)))

    def host(self) -> "Backend":
        """Return the back end that takes the layers or experts for which an accelerator has no room."""
        return self

    def optimize(self, graph: Graph) -> Graph:
        """Run this back end's passes over a traced graph, in place: fusion, then the KV cache's types."""
        fuse(graph, [name for name in self.fusions if name not in self.config.no_fuse])
        asked = self.config.cache_type_k, self.config.cache_type_v
        types = (name or self.default_cache_type for name in asked)
        return set_cache_types(graph, *types)

    @abstractmethod
    def needs(self, node: Node, rows: int) -> Needs:
        """Return what the node's kernels need of the memory plan. Raise `DeviceError` if there are none."""

    def verify_sizes(self, kind: WeightType, max_rows: int, block: int = 1) -> list[int]:
        """Return the row counts, in rising order, that are worth compiling to verify draft tokens."""
        return [max_rows]

    @abstractmethod
    def verify_costs(self, kind: WeightType, max_rows: int, block: int = 1) -> list[float]:
        """Estimate, in decode steps, the time to verify 0 to `max_rows` rows by weights of this type.

        `block` is that of their rotation. The estimates are fixed, because with timed ones a seed would not
        repeat a reply.
        """

    def count_accepted(self, drafts: Buffer, sampled: Buffer, count: Buffer) -> None:
        """Queue the count of the rows to keep: the first, and the drafts before the first wrong one."""
        raise NotImplementedError

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def new_store(self, scratch_bytes: int = 0) -> Any:
        """Make the holder of one model's weights, constants and scratch, for `Bindings.store`."""

    @abstractmethod
    def load_matrix(self, store: Any, matrix: Matrix, advance: Callable[[int], None]) -> None:
        """Repack a matrix into its one resident layout. Call `advance` with the bytes of each slice read."""

    def reserve_matrices(self, store: Any, matrices: Iterable[Matrix]) -> list[Fill]:
        """Return the calls that load the matrices. On a host, launches can be bound before those are made."""
        return [partial(self.load_matrix, store, matrix) for matrix in matrices]

    def can_stream(self, matrix: Matrix) -> bool:
        """Tell whether a program can multiply by a matrix that only `host` holds, by copying it each time."""
        return False

    def staging_bytes(self, layers: Sequence[Sequence[Matrix]]) -> int:
        """Return the memory that `stream_from_host` takes."""
        raise NotImplementedError

    def stream_from_host(self, store: Any, layers: Sequence[Sequence[Matrix]], host_store: Any) -> None:
        """Let programs use these matrices of the host, each layer's while the next one's are copied."""
        raise NotImplementedError

    def replace_rows(self, store: Any, matrix: Matrix, rows: np.ndarray, source: Packed) -> None:
        """Queue a change of these rows of a resident matrix. It is for back ends that offload experts."""
        raise NotImplementedError

    @abstractmethod
    def view(self, arena: Buffer, place: Place) -> Buffer:
        """Return a value's `[rows, width]` place in a flat fp32 arena."""

    @abstractmethod
    def lower(self, graph: Graph, bindings: Bindings) -> list[tuple[Node, Launch]]:
        """Bind the kernels of the whole graph to their buffers. Compile nothing, and run nothing."""

    @abstractmethod
    def link(self, launches: Sequence[Launch], store: Any) -> Callable[[], object]:
        """Compile launches into one call, such as the replay of a CUDA graph. Run nothing."""

    def compile(self, graph: Graph, bindings: Bindings) -> Program:
        launches = self.lower(graph, bindings)
        linked = self.link([launch for _, launch in launches], bindings.store)
        return Program(linked, graph, bindings, launches)

    def compiling_together(self) -> AbstractContextManager[None]:
        """Let `compile` finish its programs only as the block ends, so that all kernels compile at once."""
        return nullcontext()

    @abstractmethod
    def dry_run(self, graph: Graph, bucket: Bucket) -> list[tuple[Node, Launch]]:
        """Lower a graph with no weights and no memory, only to name its launches."""

    def in_use(self) -> AbstractContextManager[None]:
        """Make this the current device, and turn its running out of memory into a `DeviceError`."""
        return nullcontext()

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def device_timer(self, launches: Sequence[Launch]) -> Callable[[], list[float]] | None:
        """Return a function that runs the launches and times each by the device's clock, if it can."""
        return None

    def release_memory(self) -> None:
        """Give the system back the memory of freed buffers."""

    @abstractmethod
    def copy_bandwidth(self) -> float:
        """Measure the bytes read plus the bytes written each second, by a plain copy."""

    @abstractmethod
    def matrix_rate(self) -> float:
        """Measure the operations each second of a large dense matmul."""
