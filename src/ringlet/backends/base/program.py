"""A compiled graph, and the buffers that it is bound to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ringlet.backends.base.batch import Batch
from ringlet.backends.base.buffers import Buffer
from ringlet.backends.base.sampling import SamplingTable
from ringlet.graph.ir import Graph, Node, Value
from ringlet.graph.ops.base import Op

Launch = Callable[[], object]  # one kernel, bound to its arguments


class HostLaunch:
    """A launch that the host computes. It waits for the device, so a CUDA graph cannot capture it."""

    name = "CPU"


def name_of(launch: Launch) -> str:
    return getattr(launch, "name", "PyTorch")


@dataclass(frozen=True)
class Bindings:
    store: Any  # from `Backend.new_store`: the weights, constants and scratch that programs share
    batch: Batch
    values: Mapping[Value, Buffer]
    caches: Mapping[str, Sequence[Buffer]] = field(default_factory=dict)  # by `StateSpec.name`
    sampling: SamplingTable | None = None
    offloads: Mapping[Op, "Program"] = field(default_factory=dict)  # the host's program for each `Offload`


@dataclass(frozen=True)
class Program:
    """A compiled graph. `run` queues all of it for the batch that was loaded last, and allocates nothing."""

    run: Callable[[], object]
    graph: Graph
    bindings: Bindings
    launches: Sequence[tuple[Node, Launch]]  # in order, each with the node that it serves

    @property
    def batch(self) -> Batch:
        return self.bindings.batch

    @cached_property
    def calls_host(self) -> bool:
        return any(isinstance(launch, HostLaunch) for _, launch in self.launches)

    @property
    def inputs(self) -> list[Buffer]:
        return [self.bindings.values[value] for value in self.graph.inputs]

    @property
    def outputs(self) -> list[Buffer]:
        return [self.bindings.values[value] for value in self.graph.outputs]
