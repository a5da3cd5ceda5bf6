"""Describes a model's step: its launches, its fusions and its memory. It loads no weights. Private."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ringlet.backends.base import Backend, Bucket, name_of
from ringlet.config import EngineConfig
from ringlet.engine.planning.buckets import bucket_for
from ringlet.engine.planning.budget import Budget, Usage
from ringlet.engine.planning.placement import Placement
from ringlet.engine.planning.plan import Plan, Stage
from ringlet.errors import DeviceError
from ringlet.graph.fusion import RULES, fuse
from ringlet.graph.ir import Graph
from ringlet.graph.ops.state import PAGE
from ringlet.weights import WeightFile


def explain(file: WeightFile, backend: Backend, config: EngineConfig, *, tokens: int) -> Iterator[str]:
    """Yield the report's lines for a step of `tokens`: a decode step for one, or else a prefill."""
    placement = Placement(file, backend, config)
    plan = placement.plan
    bucket = bucket_for(1, 0) if tokens == 1 and not plan.pooling else bucket_for(0, tokens)
    step = "a decode step" if bucket.decodes else f"a prefill step of {bucket.prefill} tokens"
    yield f"{file.path.name} on {plan.hardware}"
    for stage in plan.stages:
        graphs = zip([stage.backbone_for(bucket), *stage.graphs[1:]], (bucket, Bucket(1, 0)), strict=False)
        steps = [launch for graph, rows in graphs for launch in list_launches(graph, rows, stage.backend)]
        count = sum(len(kernels) for _, kernels in steps)
        ending = ", then sampling" if stage.head and not plan.pooling else ""
        yield f"\nLaunches of {step}{_where(stage, plan)}: {count}{ending}"
        yield from _table((f"{n} x", work, _runs(kernels)) for (work, kernels), n in Counter(steps).items())
    yield "\nFused"
    ahead = [(stage.backend.unfused(), len(stage.layers)) for stage in plan.stages[:-1]]
    unfused = Plan(file, plan.backend.unfused(), config, ahead=ahead, host_experts=plan.host_experts)
    yield from _table(_fusions(unfused, config))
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


def list_launches(graph: Graph, bucket: Bucket, backend: Backend) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each op's description and the names of its kernels."""
    for node, launches in groupby(backend.dry_run(graph, bucket), lambda pair: pair[0]):
        yield str(node), tuple(name_of(launch) for _, launch in launches)


def _fusions(unfused: Plan, config: EngineConfig) -> Iterator[tuple[str, str]]:
    def count_ops(rules: Sequence[str]) -> int:
        return sum(len(fuse(graph, rules).ops()) for stage in unfused.stages for graph in stage.graphs)

    for name in RULES:
        off = name in config.no_fuse
        yield name, "switched off" if off else f"{count_ops([]) - count_ops([name])} ops fewer"


def _misses(graph: Graph) -> Iterator[tuple[str, str]]:
    for node in graph.schedule():
        for name, rule in RULES.items():
            if verdict := rule(graph, node):
                yield str(node), verdict if isinstance(verdict, str) else f"{name} is switched off"


def _memory(stage: Stage, budget: Budget) -> Iterator[tuple[str, str, str]]:
    usage = Usage.of(stage, budget.pages, budget.slots, budget.prefill_tokens)
    free = f"of {stage.free_bytes / 1e6:,.0f} MB free, with a context of {budget.context}"
    for size, name, remark in [
        (usage.weights, "weights", "at most, once repacked"),
        (usage.kv_cache, "KV cache", f"{budget.pages * PAGE} tokens"),
        (usage.states, "recurrent states", f"{budget.slots} sequences"),
        (usage.activations, "activations", f"{budget.prefill_tokens} prompt tokens in a step"),
        (usage.scratch - stage.staging_bytes, "scratch", "weights unpacked for BLAS, or experts' products"),
        (stage.staging_bytes, "streamed experts", "two layers' copies from the host"),
        (usage.reserve, "reserve", "other scratch, kernels and CUDA graphs"),
        (sum(usage), "total", free),
    ]:
        if size:
            yield f"{size / 1e6:,.1f} MB", name, remark


def _where(stage: Stage, plan: Plan) -> str:
    return f" on the {stage.name} ({len(stage.layers)} of {plan.depth} layers)" * (len(plan.stages) > 1)


def _runs(kernels: Sequence[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(kernels).items())


def _table(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yield aligned lines. First-column cells that start with a digit are set flush right."""
    rows = list(rows) or [["nothing"]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = [first.rjust(widths[0]) if first[0].isdigit() else first, *rest]
        yield "  " + "  ".join(map(str.ljust, cells, widths)).rstrip()
