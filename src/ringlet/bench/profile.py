"""Where one step's time goes: each kernel beside the floor that the hardware sets for it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from ringlet.bench import timeline
from ringlet.bench.limits import copy_bandwidth, matrix_rate, seconds
from ringlet.bench.speed import Bench, Case
from ringlet.bench.work import Work, work_of
from ringlet.engine.plan import Stage, bucket_for, round_up
from ringlet.engine.runner import Head, Trunk
from ringlet.engine.sampling import Sampling
from ringlet.explain import describe, name_of
from ringlet.graph.ir import Node
from ringlet.graph.segment import Segment
from ringlet.ops.batch import Chunk
from ringlet.ops.op import Launch
from ringlet.ops.sample import Draw


@dataclass(frozen=True)
class Line:
    """All of a step's launches of one kernel for one kind of op. The figures are their totals."""

    op: str
    kernel: str
    count: int
    seconds: float
    nbytes: float = 0
    operations: float = 0
    floor_seconds: float = 0


@dataclass(frozen=True)
class Profile:
    """Of one stage. The lines furthest from their floors come first."""

    device: str
    tokens: int
    bytes_per_second: float
    operations_per_second: float
    lines: list[Line]


class Call(NamedTuple):
    launch: Launch
    op: str
    work: Work  # of the whole op; its first launch alone has it


def profile(bench: Bench, case: Case, steps: int) -> list[Profile]:
    """Of the case's first step, with tokens drawn as a reply's are by default."""
    runner, s = bench.runner, Sampling()
    bench.fill(case)
    count = min(case.prompt, runner.budget.prefill_tokens) or 1
    chunks = [
        case.chunk(slot, bench.random_tokens(count), case.depth)
        for slot in range(1 if case.prompt else case.batch)  # prompts are read one after another
    ]
    decodes, prefills = ([], chunks) if case.prompt else (chunks, [])
    draws = [Draw(chunk.write_slot, (), 0.5, s.temperature, s.top_k, s.top_p, s.min_p) for chunk in chunks]

    def run(times: int) -> None:
        for _ in range(times):
            runner.draw(runner.forward(decodes, prefills), draws)

    run(1)
    profiles, trunks = [], runner.trunks(bucket_for(len(decodes), count * len(prefills)))
    head = runner.head(round_up(len(draws)))
    for stage, trunk in zip(runner.plan.stages, trunks, strict=True):
        calls, device = list(_calls(stage, trunk, head, chunks)), stage.device
        if device.is_gpu:
            events = timeline.record(device, lambda: run(1 + steps))
            charges = timeline.charge(events, [name_of(call.launch) for call in calls], steps)
        else:
            charges = _time_singly(stage, calls, head, steps)
        rates = copy_bandwidth(device), matrix_rate(device)
        profiles.append(Profile(device.name, count * len(chunks), *rates, tally(calls, charges, *rates)))
    return profiles


def tally(calls: Sequence[Call], charges: timeline.Charges, bandwidth: float, rate: float) -> list[Line]:
    """An op's floor goes to its slowest kernel. Its others, such as a merge, are all overhead."""
    times: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    works: defaultdict[str, list[Work]] = defaultdict(list)
    for call, charged in zip(calls, charges.launches, strict=True):
        times[call.op][name_of(call.launch)].append(charged)
        works[call.op].append(call.work)
    between = {"PyTorch": charges.others, "idle": charges.idle}
    lines = [Line("between kernels", what, 1, spent) for what, spent in between.items() if spent]
    for op, kernels in times.items():
        slowest, *others = sorted(kernels, key=lambda kernel: -sum(kernels[kernel]))
        nbytes, operations = map(sum, zip(*works[op], strict=True))
        floor = sum(max(work.nbytes / bandwidth, work.operations / rate) for work in works[op])
        lines.append(
            Line(op, slowest, len(kernels[slowest]), sum(kernels[slowest]), nbytes, operations, floor)
        )
        lines += [Line(op, kernel, len(kernels[kernel]), sum(kernels[kernel])) for kernel in others]
    return sorted(lines, key=lambda line: line.floor_seconds - line.seconds)


def _calls(stage: Stage, trunk: Trunk, head: Head, chunks: Sequence[Chunk]) -> Iterator[Call]:
    def of_segment(segment: Segment, nodes: Sequence[Node], rows: Sequence[Chunk]) -> Iterator[Call]:
        for launch, node, before in zip(segment.launches, nodes, [None, *nodes], strict=False):
            yield Call(launch, describe(node), Work() if node is before else work_of(node, stage, rows))

    yield from of_segment(trunk.segment, trunk.nodes, chunks)
    if stage.head:
        yield from of_segment(head.segment, head.nodes, [c._replace(tokens=c.tokens[-1:]) for c in chunks])
        for i, launch in enumerate(head.sampling.launches):
            yield Call(launch, "sample", Work(0 if i else head.sampler.logits[: len(chunks)].nbytes))


def _time_singly(stage: Stage, calls: Sequence[Call], head: Head, steps: int) -> timeline.Charges:
    """A CPU's launches run one at a time and in order, so each finds the caches as a step leaves them."""
    segments, passes = [Segment([call.launch], stage.device) for call in calls], []
    for _ in range(steps):
        head.hidden.normal_()  # the head may have written over the rows that were gathered for it
        passes.append([seconds(stage.device, segment.run) for segment in segments])
    return timeline.Charges([median(times) for times in zip(*passes, strict=True)], 0, 0)
