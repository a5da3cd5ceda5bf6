"""Times prefill and decode on random tokens, with no tokenizer, as llama-bench does."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ringlet.device import Device
from ringlet.engine.placement import Placement
from ringlet.engine.plan import Stage
from ringlet.engine.runner import Runner
from ringlet.ops.batch import PAGE, Chunk, count_pages, latest_of
from ringlet.ops.packed_matmul import Matmul
from ringlet.ops.sample import Draw
from ringlet.weights import WeightFile

COPY_BYTES = 256 << 20  # more than any cache holds


@dataclass(frozen=True)
class Case:
    """`batch` sequences that already hold `depth` tokens each read a prompt, or generate."""

    prompt: int
    generate: int
    depth: int = 0
    batch: int = 1

    @property
    def name(self) -> str:
        return f"pp{self.prompt}" if self.prompt else f"tg{self.generate}"

    @property
    def pages(self) -> int:
        return count_pages(self.depth + self.prompt + self.generate)


@dataclass(frozen=True)
class Result:
    case: Case
    tokens_per_second: float
    deviation: float
    bandwidth_share: (
        float | None
    )  # bytes that decode must move, over those that a plain copy moves in that time


def place(path: Path, cases: Sequence[Case], device: Device, gpu_layers: int | None) -> Placement:
    context, sequences = max(c.batch * c.pages for c in cases) * PAGE, max(c.batch for c in cases)
    return Placement(WeightFile(path), device, context=context, sequences=sequences, gpu_layers=gpu_layers)


def measure(
    placement: Placement, cases: Sequence[Case], *, threads: int | None, repetitions: int
) -> Iterator[Result]:
    if threads:
        torch.set_num_threads(threads)
    plan, budget = placement.plan, placement.budget()
    placement.announce(budget)
    with plan.device.in_use():
        bandwidths = {stage: copy_bandwidth(stage.device) for stage in plan.stages}
        runner = Runner(plan, budget)
        for case in cases:
            yield _measure_case(runner, case, repetitions, bandwidths)


def copy_bandwidth(device: Device) -> float:
    """Bytes read plus bytes written per second."""
    source = torch.randint(256, (COPY_BYTES,), dtype=torch.uint8, device=device.place)
    copy, copies = source.clone(), 16 if device.is_gpu else 1
    seconds = min(_seconds(device, lambda: [copy.copy_(source) for _ in range(copies)]) for _ in range(3))
    return 2 * copies * COPY_BYTES / seconds


def _measure_case(runner: Runner, case: Case, repetitions: int, bandwidths: Mapping[Stage, float]) -> Result:
    def work() -> None:
        if case.prompt:
            _prefill(runner, case, case.depth, case.prompt)
        else:
            _decode(runner, case, case.generate)

    if case.depth:
        _prefill(runner, case, 0, case.depth)
    if case.prompt:  # compiles, and warms the device up
        work()
    else:
        _decode(runner, case, 1)
    tokens = case.batch * (case.prompt + case.generate)
    rates = [tokens / _seconds(runner.device, work) for _ in range(repetitions)]
    rate = statistics.fmean(rates)
    floor = sum(_step_bytes(stage, case) / bandwidth for stage, bandwidth in bandwidths.items())
    share = None if case.prompt else floor * rate / case.batch
    return Result(case, rate, statistics.stdev(rates) if repetitions > 1 else 0.0, share)


def _chunk(case: Case, slot: int, tokens: Sequence[int], past: int) -> Chunk:
    return Chunk(tokens, past, range(slot * case.pages, (slot + 1) * case.pages), slot, slot)


def _prefill(runner: Runner, case: Case, past: int, count: int) -> None:
    step, tokens = (
        runner.budget.prefill_tokens,
        random.Random(0).choices(range(runner.plan.vocabulary), k=count),
    )
    for slot in range(case.batch):
        for first in range(0, count, step):
            trunk = runner.forward([], [_chunk(case, slot, tokens[first : first + step], past + first)])
        runner.draw(trunk, [Draw(slot)])


def _decode(runner: Runner, case: Case, steps: int) -> None:
    """As in the engine, each step feeds on the last one's token, which the host reads one step late."""
    slots = range(case.batch)
    reading: Callable[[], list[int]] = list
    for past in range(case.depth, case.depth + steps):
        trunk = runner.forward([_chunk(case, slot, [latest_of(slot)], past) for slot in slots], [])
        earlier, reading = reading, runner.draw(trunk, [Draw(slot) for slot in slots])
        earlier()


def _step_bytes(stage: Stage, case: Case) -> float:
    """Every multiplied weight once; each sequence's keys and values, and its states both ways."""
    weights = sum(op.matrix.nbytes for op in stage.ops if isinstance(op, Matmul))
    pages = (case.depth + case.generate / 2) / PAGE
    return weights + case.batch * (pages * stage.page_bytes + 2 * stage.slot_bytes)


def _seconds(device: Device, work: Callable[[], object]) -> float:
    device.synchronize()
    start = time.perf_counter()
    work()
    device.synchronize()
    return time.perf_counter() - start
