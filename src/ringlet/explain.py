"""A model's step in words: its launches, its fusions and its memory. It loads no weights. Private."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from ringlet.device import Device
from ringlet.engine.budget import Budget, Usage
from ringlet.engine.placement import Placement
from ringlet.engine.plan import Plan, Stage, bucket_for
from ringlet.errors import DeviceError
from ringlet.graph.errand import Away
from ringlet.graph.ir import Graph, Node
from ringlet.graph.rules import RULES, fuse
from ringlet.ops.batch import PAGE, Batch, Bucket
from ringlet.ops.elementwise import Elementwise
from ringlet.ops.embed import Embed
from ringlet.ops.experts import FanIn, FanOut, Route
from ringlet.ops.matrix import Matrix
from ringlet.ops.norm import Norm
from ringlet.ops.op import Context, Launch, Op, Store
from ringlet.ops.packed_matmul import LAYOUTS, Matmul
from ringlet.ops.sink import Form, Sink
from ringlet.quant import Packed
from ringlet.weights import WeightFile

META = torch.device("meta")


def explain(
    file: WeightFile, device: Device, *, tokens: int, context: int | None, gpu_layers: int | None
) -> Iterator[str]:
    """One token is a decode step, and more are a prefill."""
    placement = Placement(file, device, context=context, gpu_layers=gpu_layers)
    plan, bucket = placement.plan, bucket_for(1, 0) if tokens == 1 else bucket_for(0, tokens)
    step = "a decode step" if tokens == 1 else f"a prefill step of {bucket.prefill} tokens"
    yield f"{file.path.name} on {plan.hardware}"
    for stage in plan.stages:
        graphs = zip(stage.graphs, (bucket, Bucket(1, 0)), strict=False)
        steps = [launch for graph, rows in graphs for launch in list_launches(graph, rows, stage.device)]
        count, ending = sum(len(kernels) for _, kernels in steps), ", then sampling" if stage.head else ""
        yield f"\nLaunches of {step}{_where(stage, plan)}: {count}{ending}"
        yield from _table((f"{n} x", work, _runs(kernels)) for (work, kernels), n in Counter(steps).items())
    yield "\nFused"
    ahead = [(stage.device, len(stage.layers)) for stage in plan.stages[:-1]]
    yield from _table(_fusions(Plan(file, plan.device, rules=(), ahead=ahead), device))
    yield "\nNot fused"
    misses = Counter(miss for stage in plan.stages for graph in stage.graphs for miss in _misses(graph))
    yield from _table((f"{count} x", *miss) for miss, count in misses.items())
    try:
        budget = placement.budget()
    except DeviceError as refusal:
        yield f"\nMemory\n  {refusal}"
        return
    for stage in plan.stages:
        yield f"\nMemory{_where(stage, plan)}"
        yield from _table(_memory(stage, budget))


def list_launches(graph: Graph, bucket: Bucket, device: Device) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each op's work and kernels. It is bound as the engine would bind it, to tensors without memory."""
    device = replace(device, place=META)
    store, empty = Store(device), partial(torch.empty, device=META)
    batch = Batch(bucket, device, max_pages=1, latest=empty(1, dtype=torch.int32))
    for node in graph.schedule():
        if isinstance(op := node.op, Op):
            for matrix in op.matrices():
                store.keep(matrix, partial(_hollow_weights, matrix, device))
            kept = op.cache(device)
            caches = {op: [empty((1, *shape), dtype=kept.dtype) for shape in kept.shapes]} if kept else {}
            inputs, outputs = (
                [empty(bucket.rows, v.width) for v in vs] for vs in (node.inputs, node.outputs)
            )
            launches = op.bind(Context(device, store, batch, caches), inputs, outputs)
            yield describe(node), tuple(map(name_of, launches))


def name_of(launch: Launch) -> str:
    return getattr(launch, "name", "PyTorch")


def describe(node: Node) -> str:
    match node.op:
        case Matmul(matrix):
            return f"matmul {matrix.type.name} [{matrix.rows}, {matrix.width}]"
        case Route(router):
            return f"route to {router.slots} of {router.experts} experts"
        case FanOut(router, bank) | FanIn(router, bank):
            shape = f"{router.experts}, {bank.parts * bank.height}, {bank.matrix.width}"
            return f"experts {bank.matrix.type.name} [{shape}]{' + shared' * (len(node.inputs) > 2)}"
        case Away():
            return "experts, by way of the host"
        case Embed(table):
            return f"embed {table.type.name} [{table.rows}, {table.width}]"
        case Norm(_, sinks):
            ends = " | ".join(" + ".join(_stages(sink)) or "fp32" for sink in sinks)
            return f"{'add + ' * (len(node.inputs) - 1)}norm -> {ends}"
        case Elementwise(formula, head_norm, sink):
            stages = ["head norm"] * bool(head_norm) + [formula] * (formula != "copy")
            return " -> ".join(filter(None, (" + ".join(stages), " + ".join(_stages(sink)))))
    return type(node.op).__name__


def _stages(sink: Sink) -> list[str]:
    stages = ["regroup"] * bool(sink.regroup) + [f"hadamard {sink.block}"] * bool(sink.rotation)
    return stages + [sink.form.value] * (sink.form != Form.PLAIN)


@cache
def _hollow_weights(matrix: Matrix, device: Device) -> Any:
    blocks = torch.empty(matrix.rows, matrix.type.nbytes(matrix.width), dtype=torch.uint8, device=META)
    return LAYOUTS[device.kernels].repack(Packed(matrix.type, blocks))


def _fusions(unfused: Plan, device: Device) -> Iterator[tuple[str, str]]:
    def count_ops(rules: Sequence[str]) -> int:
        return sum(len(fuse(graph, rules).ops()) for stage in unfused.stages for graph in stage.graphs)

    for name in RULES:
        off = name in device.settings.no_fuse
        yield name, "switched off" if off else f"{count_ops([]) - count_ops([name])} ops fewer"


def _misses(graph: Graph) -> Iterator[tuple[str, str]]:
    for node in graph.schedule():
        for name, rule in RULES.items():
            if verdict := rule(graph, node):
                yield describe(node), verdict if isinstance(verdict, str) else f"{name} is switched off"


def _memory(stage: Stage, budget: Budget) -> Iterator[tuple[str, str, str]]:
    usage = Usage.of(stage, budget.pages, budget.slots, budget.prefill_tokens)
    for size, name, remark in [
        (usage.weights, "weights", "at most, once repacked"),
        (usage.keys_and_values, "keys and values", f"{budget.pages * PAGE} tokens"),
        (usage.states, "recurrent states", f"{budget.slots} sequences"),
        (usage.activations, "activations", f"{budget.prefill_tokens} prompt tokens in a step"),
        (usage.scratch, "scratch", "weights unpacked for BLAS, or experts' products"),
        (usage.reserve, "reserve", "other scratch, kernels and their recordings"),
        (
            sum(usage),
            "total",
            f"of {stage.free_bytes / 1e6:,.0f} MB free, with a context of {budget.context}",
        ),
    ]:
        if size:
            yield f"{size / 1e6:,.1f} MB", name, remark


def _where(stage: Stage, plan: Plan) -> str:
    return f" on the {stage.device.name} ({len(stage.layers)} of {plan.depth} layers)" * (
        len(plan.stages) > 1
    )


def _runs(kernels: Sequence[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(kernels).items())


def _table(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Cells that start with a number, in the first column, are set flush right."""
    rows = list(rows) or [["nothing"]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = [first.rjust(widths[0]) if first[0].isdigit() else first, *rest]
        yield "  " + "  ".join(map(str.ljust, cells, widths)).rstrip()
