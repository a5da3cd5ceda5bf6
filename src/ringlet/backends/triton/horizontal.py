"""Horizontal fusion: independent launches of a one-token step share a grid, and so one launch's latency."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import triton
import triton.language as tl

from ringlet.backends.base import Launch
from ringlet.backends.common.device import Device
from ringlet.backends.triton.core.launch import KernelLaunch
from ringlet.graph.ir import Graph, Node
from ringlet.graph.ops.base import BatchShape, Op, Type, Work


@triton.jit
def horizontally_fused(parts: tl.tuple, PARTS: tl.constexpr) -> None:
    """A part is a kernel, its arguments, and the start and stop of its programs."""
    for i in tl.static_range(PARTS):
        if (tl.program_id(0) >= parts[i][2]) & (tl.program_id(0) < parts[i][3]):
            parts[i][0](*parts[i][1], parts[i][2])


@dataclass(frozen=True)
class Fused(Op):
    """Stands for the nodes of a fused launch, in `explain` and in profiles."""

    nodes: tuple[Node, ...]

    def infer(self, *inputs: Type) -> tuple[Type, ...]:
        return ()

    def work(self, batch: BatchShape) -> Work:
        return Work(*map(sum, zip(*(node.work(batch) for node in self.nodes), strict=True)))

    def describe(self, inputs: int) -> str:
        return " | ".join(map(str, self.nodes))


class FusedLaunch(KernelLaunch):
    def __init__(self, device: Device, parts: Sequence[KernelLaunch]) -> None:
        self.parts, (warps,) = parts, {part.options["num_warps"] for part in parts}
        bounds = [*map(tl.constexpr, accumulate((part.grid[0] for part in parts), initial=0))]
        arguments = tuple(
            (part.kernel, _with_constants(part), *bounds[i : i + 2]) for i, part in enumerate(parts)
        )
        grid, registers = (bounds[-1].value,), max(part.options.get("maxnreg") or 0 for part in parts) or None
        super().__init__(
            horizontally_fused, grid, device, arguments, len(parts), num_warps=warps, maxnreg=registers
        )


def fuse_launches(
    graph: Graph, launches: Sequence[tuple[Node, Launch]], device: Device
) -> Iterator[tuple[Node, Launch]]:
    """Fuse neighbours within each independent run, whose places the memory plan keeps apart for one row."""
    runs = {node: i for i, run in enumerate(graph.independent_runs()) for node in run}

    def run_of(pair: tuple[Node, Launch]) -> int | None:
        return runs[pair[0]] if getattr(pair[1], "forms", None) else None

    for run, group in groupby(launches, run_of):
        nodes, members = zip(*group, strict=True)
        if run is None or len(nodes) == 1:
            yield from zip(nodes, members, strict=True)
        else:  # More warps mean fewer programs, which start sooner.
            warps = max(set.intersection(*({*member.forms} for member in members)))
            yield Node(Fused(nodes), (), ()), FusedLaunch(device, [member.forms[warps] for member in members])


def _with_constants(launch: KernelLaunch) -> tuple[object, ...]:
    """Mark the arguments that the kernel declares constant, since a tuple's members have no annotations."""
    kinds = launch.kernel.fn.__annotations__.values()
    return tuple(
        tl.constexpr(x) if kind is tl.constexpr else x for x, kind in zip(launch.args, kinds, strict=False)
    )
