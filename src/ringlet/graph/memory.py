"""The memory plan: a fixed place in one arena for each value, so that no launch overwrites a live input."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from ringlet.graph.ir import Graph, Node, Value
from ringlet.graph.ops.view import Columns

ALIGNMENT = 64  # in fp32 elements, as all sizes here are


class Place(NamedTuple):
    start: int
    rows: int
    width: int
    stride: int

    @property
    def stop(self) -> int:
        return self.start + (self.rows - 1) * self.stride + self.width

    def overlaps(self, other: "Place") -> bool:
        return self.start < other.stop and other.start < self.stop


class Needs(NamedTuple):
    """What a back end's kernels need of the memory plan, for one node and number of rows."""

    scratch: int = 0  # bytes, if too many to be left to the budget's fixed reserve
    in_place: frozenset[tuple[int, int]] = frozenset()  # (output, input) pairs that may be the same elements


@dataclass(frozen=True)
class MemoryPlan:
    places: dict[Value, Place]
    size: int


def plan_memory(graph: Graph, rows: int, needs: Callable[[Node, int], Needs]) -> MemoryPlan:
    """Allocate by first fit. An output takes the place of a dying input where the back end allows that.

    With one row, places are freed only between independent runs, whose nodes a GPU may launch together.
    """
    nodes = graph.schedule()
    unfinished = {node for run in graph.independent_runs() for node in run[:-1]} if rows == 1 else set()
    owners, deaths = _lifetimes(graph, nodes)
    places: dict[Value, Place] = {}
    alive: set[Value] = set()

    def first_fit(width: int) -> Place:
        start = 0
        for taken in sorted(places[value] for value in alive):
            if start + rows * width <= taken.start:
                break
            start = -(-taken.stop // ALIGNMENT) * ALIGNMENT
        return Place(start, rows, width, width)

    for value in graph.inputs:
        places[value] = first_fit(value.width)
        alive.add(value)
    for time, node in enumerate(nodes):
        if isinstance(node.op, Columns):
            whole, (view,) = places[node.inputs[0]], node.outputs
            places[view] = whole._replace(start=whole.start + node.op.start, width=view.width)
        if node.is_view:
            continue
        read, in_place = [owners[value] for value in node.inputs], needs(node, rows).in_place
        for i, value in enumerate(node.outputs):
            offered = (x for j, x in enumerate(node.inputs) if (i, j) in in_place)
            dying = (x for x in offered if x in alive and deaths[x] == time and read.count(x) == 1)
            donor = next((x for x in dying if x.width == value.width), None)
            places[value] = places[donor] if donor else first_fit(value.width)
            alive.difference_update([donor])
            alive.add(value)
        check_aliases(node, places, in_place)
        if node not in unfinished:
            alive = {value for value in alive if deaths[value] > time}
    return MemoryPlan(places, max(place.stop for place in places.values()))


def check_aliases(node: Node, places: dict[Value, Place], in_place: Collection[tuple[int, int]]) -> None:
    """Raise if an output overlaps an input, unless they coincide and the back end declares that safe.

    Weights, caches and the adapters' scales lie outside the arena, so nothing can overlap them.
    """
    outputs = [places[v] for v in node.outputs]
    inputs = {j: places[v] for j, v in enumerate(node.inputs) if v in places}
    if any(a.overlaps(b) for a, b in combinations(outputs, 2)):
        raise ValueError(f"Two outputs of {type(node.op).__name__} overlap")
    for i, out in enumerate(outputs):
        for j, read in inputs.items():
            if out.overlaps(read) and not (out == read and (i, j) in in_place):
                raise ValueError(f"Output {i} of {type(node.op).__name__} would overwrite its input {j}")


def _lifetimes(graph: Graph, nodes: Sequence[Node]) -> tuple[dict[Value, Value], dict[Value, int]]:
    """Return the value that owns each value's memory, and the last node that needs each owner."""
    owners = {value: value for value in graph.inputs}
    deaths = dict.fromkeys(graph.inputs, 0)
    for time, node in enumerate(nodes):
        for value in node.outputs:
            owners[value] = owners[node.inputs[0]] if isinstance(node.op, Columns) else value
        deaths.update((owners[value], time) for value in node.inputs + node.outputs)
    deaths.update((owners[value], len(nodes)) for value in graph.outputs)
    return owners, deaths
