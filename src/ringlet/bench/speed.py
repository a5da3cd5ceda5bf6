"""Times prefill and decode on random tokens, with no tokenizer, as llama-bench does."""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ringlet.bench.limits import copy_bandwidth, seconds
from ringlet.device import Device
from ringlet.engine.placement import Placement
from ringlet.engine.plan import Stage, weights_read
from ringlet.engine.runner import Runner
from ringlet.errors import DeviceError
from ringlet.ops.batch import PAGE, Chunk, count_pages, latest_of
from ringlet.ops.sample import Draw
from ringlet.weights import WeightFile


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
        """Of one sequence."""
        return count_pages(self.depth + self.prompt + self.generate)

    @property
    def context(self) -> int:
        return self.batch * self.pages * PAGE

    def chunk(self, slot: int, tokens: Sequence[int], past: int) -> Chunk:
        return Chunk(tokens, past, range(slot * self.pages, (slot + 1) * self.pages), slot, slot)


@dataclass(frozen=True)
class Result:
    case: Case
    tokens_per_second: float
    deviation: float
    # The bytes that decode must move, over those that a plain copy moves in that time.
    bandwidth_share: float | None = None

    @classmethod
    def of(cls, case: Case, rates: Sequence[float], bandwidth_share: float | None = None) -> Self:
        deviation = statistics.stdev(rates) if len(rates) > 1 else 0.0
        return cls(case, statistics.fmean(rates), deviation, bandwidth_share)


def place(path: Path, cases: Sequence[Case], device: Device, gpu_layers: int | None) -> Placement:
    context, sequences = max(case.context for case in cases), max(case.batch for case in cases)
    return Placement(WeightFile(path), device, context=context, sequences=sequences, gpu_layers=gpu_layers)


def step_bytes(stage: Stage, case: Case) -> float:
    """Of a decode: each multiplied weight; each sequence's keys and values, and its states both ways."""
    pages = (case.depth + case.generate / 2) / PAGE
    cached = pages * stage.page_bytes + min(pages, stage.window / PAGE) * stage.twin_bytes
    return weights_read(stage.ops, case.batch) + case.batch * (cached + 2 * stage.slot_bytes)


class Bench:
    """Runs cases on one loaded model."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._written: set[tuple[int, int]] = set()  # slots, each with a page that is full of real values

    def measure(self, case: Case, repetitions: int) -> Result:
        def work(steps: int = case.generate) -> None:
            if case.prompt:
                self._prefill(case, case.depth, case.prompt)
            else:
                self._decode(case, steps)

        self.fill(case)
        work(steps=1)  # compiles, and warms the device up
        tokens = case.batch * (case.prompt + case.generate)
        rates = [tokens / seconds(self.runner.device, work) for _ in range(repetitions)]
        if case.prompt:
            return Result.of(case, rates)
        floor = sum(
            step_bytes(stage, case) / copy_bandwidth(stage.device) for stage in self.runner.plan.stages
        )
        return Result.of(case, rates, floor * statistics.fmean(rates) / case.batch)

    def fill(self, case: Case) -> None:
        """Brings the sequences to their depth. Speed does not depend on whose values the caches hold."""
        if case.batch > (slots := self.runner.budget.slots):
            raise DeviceError(f"There is memory for {slots} sequences, not {case.batch}; run fewer together.")
        pages = range(count_pages(case.depth))
        wanted = {(slot, slot * case.pages + page) for slot in range(case.batch) for page in pages}
        if not wanted <= self._written:
            self._prefill(case, 0, len(pages) * PAGE)
            self._written |= wanted

    def random_tokens(self, count: int) -> list[int]:
        return random.Random(0).choices(range(self.runner.plan.vocabulary), k=count)

    def _prefill(self, case: Case, past: int, count: int) -> None:
        step, tokens = self.runner.budget.prefill_tokens, self.random_tokens(count)
        for slot in range(case.batch):
            for first in range(0, count, step):
                trunk = self.runner.forward(
                    [], [case.chunk(slot, tokens[first : first + step], past + first)]
                )
            self.runner.draw(trunk, [Draw(slot)])

    def _decode(self, case: Case, steps: int) -> None:
        """As in the engine, each step feeds on the last one's token, which the host reads one step late."""
        slots = range(case.batch)
        reading: Callable[[], list[int]] = list
        for past in range(case.depth, case.depth + steps):
            trunk = self.runner.forward([case.chunk(slot, [latest_of(slot)], past) for slot in slots], [])
            earlier, reading = reading, self.runner.draw(trunk, [Draw(slot) for slot in slots])
            earlier()
