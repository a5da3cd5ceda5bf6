"""A graph bound to buffers: a flat list of launches, replayed as a CUDA graph or by native threads."""

import threading
from collections.abc import Sequence
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ringlet.device import Device
from ringlet.graph.errand import Errand
from ringlet.graph.ir import Graph, Node
from ringlet.graph.memory import MemoryPlan
from ringlet.ops.op import Context, Launch, Op


class Bound(NamedTuple):
    launches: list[Launch]
    inputs: list[Tensor]
    outputs: list[Tensor]
    nodes: list[Node]  # that each launch serves


def bind(graph: Graph, context: Context, plan: MemoryPlan, arena: Tensor) -> Bound:
    views = {
        value: arena[place.start : place.stop].as_strided((place.rows, place.width), (place.stride, 1))
        for value, place in plan.places.items()
    }
    launches, nodes = list[Launch](), list[Node]()
    for node in graph.schedule():
        if isinstance(node.op, Op):
            launches += node.op.bind(
                context, [views[v] for v in node.inputs], [views[v] for v in node.outputs]
            )
            nodes += [node] * (len(launches) - len(nodes))
    return Bound(launches, [views[v] for v in graph.inputs], [views[v] for v in graph.outputs], nodes)


class Segment:
    """Making one compiles and records its launches, and runs none of them. An errand cuts the recording."""

    def __init__(self, launches: Sequence[Launch], device: Device) -> None:
        self.launches = launches  # they keep their buffers alive
        runs = list[Launch]()
        for away, group in groupby(launches, lambda launch: isinstance(launch, Errand)):
            some = list(group)
            runs += some if away else [_replayable(some, device)]
        self.run = runs[0] if len(runs) == 1 else partial(_run_each, runs)


def _replayable(launches: Sequence[Launch], device: Device) -> Launch:
    if device.is_gpu:
        return _record(launches, device).replay
    if device.kernels == "numba":
        from ringlet.ops.cpu.program import Program

        return Program(launches).run
    return partial(_run_each, launches)


def _run_each(launches: Sequence[Launch]) -> None:
    for launch in launches:
        launch()


_recording_lock = threading.Lock()


@cache
def _recording_stream(place: torch.device) -> torch.cuda.Stream:
    """One for all recordings, because cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(place)


def _record(launches: Sequence[Launch], device: Device) -> torch.cuda.CUDAGraph:
    from ringlet.ops.kernel import compile_all, start_blas

    compile_all(launches)
    recording = torch.cuda.CUDAGraph()
    with _recording_lock, torch.cuda.stream(_recording_stream(device.place)):
        start_blas(launches, device.place)
        recording.capture_begin(capture_error_mode="thread_local")
        try:
            for launch in launches:
                launch()
        finally:
            recording.capture_end()
    return recording
