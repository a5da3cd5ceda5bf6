"""Profiles one step: each kernel's time beside its floor, the least time that the hardware allows."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from ringlet.backends.base import Launch, Program, SamplingMetadata, ScheduledSeq, name_of
from ringlet.bench import timeline
from ringlet.bench.speed import Bench, Case
from ringlet.bench.timing import seconds
from ringlet.engine import SamplingParams
from ringlet.engine.planning.buckets import bucket_for, round_up
from ringlet.engine.planning.plan import Stage
from ringlet.engine.worker.model_runner import LmHead
from ringlet.graph.ops.base import BatchShape, Work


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
    """The profile of one stage. The lines furthest from their floors come first."""

    device: str
    tokens: int
    bytes_per_second: float
    operations_per_second: float
    lines: list[Line]


class Call(NamedTuple):
    launch: Launch
    op: str
    work: Work  # the whole op's work on its first launch, and none on later ones


def profile(bench: Bench, case: Case, steps: int) -> list[Profile]:
    """Profile the case's first step, with the default sampling parameters."""
    runner, s = bench.runner, SamplingParams()
    bench.fill(case)
    count = min(case.prompt, runner.budget.prefill_tokens) or 1
    slots = range(1 if case.prompt else case.batch)  # Prompts are prefilled one after another.
    seqs = [case.seq(slot, bench.random_tokens(count), case.depth) for slot in slots]
    decodes, prefills = ([], seqs) if case.prompt else (seqs, [])
    settings = s.temperature, s.top_k, s.top_p, s.min_p
    samples = [SamplingMetadata(seq.write_slot, (), 0.5, *settings) for seq in seqs]

    def run(times: int) -> None:
        for _ in range(times):
            bench.sample(runner.forward(decodes, prefills), samples)

    run(1)
    profiles, backbones = [], runner.backbones(bucket_for(len(decodes), count * len(prefills)))
    head = runner.head(round_up(len(samples)))
    for stage, backbone in zip(runner.plan.stages, backbones, strict=True):
        calls, backend = list(_calls(backbone, seqs)), stage.backend
        last_tokens = [seq._replace(tokens=seq.tokens[-1:]) for seq in seqs]
        for program in (head.program, head.sampler) if stage.head else ():
            calls += _calls(program, last_tokens)
        if not backend.info.has_timeline:
            charges = _time_singly(stage, calls, backbone, head, steps)
        else:
            events = timeline.record(backend, lambda: run(1 + steps))
            charges = timeline.charge(events, [name_of(call.launch) for call in calls], steps)
        rates = backend.copy_bandwidth(), backend.matrix_rate()
        profiles.append(Profile(stage.name, count * len(seqs), *rates, tally(calls, charges, *rates)))
    return profiles


def tally(calls: Sequence[Call], charges: timeline.Charges, bandwidth: float, rate: float) -> list[Line]:
    """Sum the time by op and kernel. An op's floor goes to its slowest kernel; the others are overhead."""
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
        durations = kernels[slowest]
        lines.append(Line(op, slowest, len(durations), sum(durations), nbytes, operations, floor))
        lines += [Line(op, kernel, len(kernels[kernel]), sum(kernels[kernel])) for kernel in others]
    return sorted(lines, key=lambda line: line.floor_seconds - line.seconds)


def _calls(program: Program, seqs: Sequence[ScheduledSeq]) -> Iterator[Call]:
    shape = BatchShape([seq.num_computed_tokens for seq in seqs], [len(seq.tokens) for seq in seqs])
    before = None
    for node, launch in program.launches:
        yield Call(launch, str(node), Work() if node is before else node.work(shape))
        before = node


def _time_singly(
    stage: Stage, calls: Sequence[Call], backbone: Program, head: LmHead, steps: int
) -> timeline.Charges:
    """Time the launches one at a time and in order, so each finds the caches as a step leaves them."""
    backend, passes = stage.backend, []
    runs = [backend.link([call.launch], backbone.bindings.store) for call in calls]
    timer = backend.device_timer([call.launch for call in calls])
    size = len(head.hidden), head.program.graph.inputs[0].width
    hidden = np.random.default_rng(0).standard_normal(size, np.float32)
    for _ in range(steps):
        if stage.head:  # The head may have written over the rows that were gathered for it.
            backend.upload(hidden, head.hidden)
        passes.append(timer() if timer else [seconds(backend, run) for run in runs])
    return timeline.Charges([median(times) for times in zip(*passes, strict=True)], 0, 0)
