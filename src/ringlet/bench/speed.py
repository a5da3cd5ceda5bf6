"""Times prefill and decode on random tokens, with no tokenizer, as llama-bench does."""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ringlet.backends.base import Backend, Program, SamplingMetadata, ScheduledSeq, pending_token
from ringlet.bench.timing import seconds
from ringlet.config import EngineConfig
from ringlet.engine.planning.placement import Placement
from ringlet.engine.planning.plan import Stage, weights_read
from ringlet.engine.worker.model_runner import ModelRunner
from ringlet.errors import DeviceError
from ringlet.graph.ops.state import PAGE, count_pages
from ringlet.weights import WeightFile


@dataclass(frozen=True)
class Case:
    """A test in which `batch` sequences of `depth` tokens each prefill `prompt` or decode `generate` more."""

    prompt: int
    generate: int
    depth: int = 0
    batch: int = 1

    @property
    def name(self) -> str:
        return f"pp{self.prompt}" if self.prompt else f"tg{self.generate}"

    @property
    def pages(self) -> int:
        """The pages that one sequence takes."""
        return count_pages(self.depth + self.prompt + self.generate)

    @property
    def context(self) -> int:
        return self.batch * self.pages * PAGE

    def seq(self, slot: int, tokens: Sequence[int], past: int) -> ScheduledSeq:
        return ScheduledSeq(tokens, past, range(slot * self.pages, (slot + 1) * self.pages), slot, slot)


@dataclass(frozen=True)
class Result:
    case: Case
    tokens_per_second: float
    deviation: float
    # This is the bytes that decode must move, over those that a plain copy moves in the same time.
    bandwidth_share: float | None = None

    @classmethod
    def of(cls, case: Case, rates: Sequence[float], bandwidth_share: float | None = None) -> Self:
        deviation = statistics.stdev(rates) if len(rates) > 1 else 0.0
        return cls(case, statistics.fmean(rates), deviation, bandwidth_share)


def place(path: Path, cases: Sequence[Case], backend: Backend, config: EngineConfig) -> Placement:
    """Place a model with the context and the sequences that the largest cases need."""
    context, sequences = max(case.context for case in cases), max(case.batch for case in cases)
    return Placement(
        WeightFile(path, config=config), backend, replace(config, context=context, max_num_seqs=sequences)
    )


def step_bytes(stage: Stage, case: Case) -> float:
    """Count a decode step's bytes: the weights, and each sequence's KV cache and states, read and written."""
    pages = (case.depth + case.generate / 2) / PAGE
    cached = pages * stage.page_bytes + min(pages, stage.window / PAGE) * stage.swa_page_bytes
    return weights_read(stage.ops, case.batch) + case.batch * (cached + 2 * stage.slot_bytes)


class Bench:
    """Runs cases on one loaded model."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self._written: set[tuple[int, int]] = set()  # the (slot, page) pairs that are full of real values

    def measure(self, case: Case, repetitions: int) -> Result:
        def work(steps: int = case.generate) -> None:
            if case.prompt:
                self._prefill(case, case.depth, case.prompt)
            else:
                self._decode(case, steps)

        self.fill(case)
        work(steps=1)  # This compiles the kernels, and warms the device up.
        tokens = case.batch * (case.prompt + case.generate)
        rates = [tokens / seconds(self.runner.backend, work) for _ in range(repetitions)]
        if case.prompt:
            return Result.of(case, rates)
        stages = self.runner.plan.stages
        floor = sum(step_bytes(stage, case) / stage.backend.copy_bandwidth() for stage in stages)
        return Result.of(case, rates, floor * statistics.fmean(rates) / case.batch)

    def fill(self, case: Case) -> None:
        """Prefill the sequences to their depth. Filled pages are reused, as values do not affect speed."""
        if case.batch > (slots := self.runner.budget.slots):
            raise DeviceError(f"There is memory for {slots} sequences, not {case.batch}; run fewer together.")
        pages = range(count_pages(case.depth))
        wanted = {(slot, slot * case.pages + page) for slot in range(case.batch) for page in pages}
        if not wanted <= self._written:
            self._prefill(case, 0, len(pages) * PAGE)
            self._written |= wanted

    def sample(self, backbone: Program, samples: Sequence[SamplingMetadata]) -> Callable[[], list[int]]:
        return self.runner.sample(self.runner.head_for(backbone, samples), samples)

    def random_tokens(self, count: int) -> list[int]:
        return random.Random(0).choices(range(self.runner.plan.vocabulary), k=count)

    def _prefill(self, case: Case, past: int, count: int) -> None:
        step, tokens = self.runner.budget.prefill_tokens, self.random_tokens(count)
        for slot in range(case.batch):
            for first in range(0, count, step):
                prefill = case.seq(slot, tokens[first : first + step], past + first)
                backbone = self.runner.forward([], [prefill])
            self.sample(backbone, [SamplingMetadata(slot)])

    def _decode(self, case: Case, steps: int) -> None:
        """Decode as the engine does: a step reads the last token on the device, and the host lags a step."""
        slots = range(case.batch)
        reading: Callable[[], list[int]] = list
        for past in range(case.depth, case.depth + steps):
            decodes = [case.seq(slot, [pending_token(slot)], past) for slot in slots]
            backbone = self.runner.forward(decodes, [])
            earlier, reading = reading, self.sample(backbone, [SamplingMetadata(slot) for slot in slots])
            earlier()
