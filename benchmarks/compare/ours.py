"""Ringlet's rows of one file, in a process that loads it once. A fault on a GPU ends only that process.

On a CPU PyTorch is imported only after the memory is measured, since a user's process does without it.
"""

import multiprocessing
import resource
import sys
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from benchmarks.compare.results import Outcome, failure
from benchmarks.compare.suites import Row
from ringlet.bench.speed import Bench, Case, Result, step_bytes
from ringlet.bench.timing import seconds
from ringlet.config import EngineConfig
from ringlet.engine.planning.budget import Usage
from ringlet.graph.ops.state import PAGE
from ringlet.llm import Model
from ringlet.llm.loaded_model import LoadedModel

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "seed": 0}
MAX_READ_BYTES = 2 << 30
ALL_LAYERS = 999  # as the peer has them: a model that does not fit is a failure, never a split


class Setup(NamedTuple):
    device: str
    threads: int
    repetitions: int
    patience: float  # seconds that a row may take
    n_cpu_moe: int = 0


def measure_ours(path: Path, rows: Sequence[Row], setup: Setup) -> Iterator[tuple[Row, Outcome]]:
    """The rows share a cache type. After one fails, a new process takes those that are left."""
    spawn, left = multiprocessing.get_context("spawn"), list(rows)
    while left:
        reader, writer = spawn.Pipe(duplex=False)
        worker = spawn.Process(target=_work, args=(path, left, setup, writer))
        worker.start()
        writer.close()
        try:
            if "error" in (outcome := _receive(reader, setup.patience)):  # of loading
                yield from ((row, outcome) for row in left)
                return
            while left and "error" not in outcome:
                yield left.pop(0), (outcome := _receive(reader, setup.patience))
        finally:
            worker.kill()
            worker.join()


def _receive(reader: Connection, patience: float) -> Outcome:
    try:
        return reader.recv() if reader.poll(patience) else {"error": f"No result within {patience:g} s."}
    except EOFError:
        return {"error": "The process died."}


def _work(path: Path, rows: Sequence[Row], setup: Setup, writer: Connection) -> None:
    try:
        loaded = Loaded(path, rows, setup)
        writer.send({})
        for row in rows:
            writer.send(getattr(loaded, row.kind)(row.case))
    except Exception as error:
        traceback.print_exc()
        writer.send(failure(error))


class Loaded:
    """A model as `ringlet.load` gives it, with a method for each kind of row."""

    def __init__(self, path: Path, rows: Sequence[Row], setup: Setup) -> None:
        config = EngineConfig.parse(
            device=setup.device,
            context=max(row.case.context for row in rows) + PAGE,
            gpu_layers=None if setup.device == "cpu" else ALL_LAYERS,
            cache_type_k=rows[0].cache,
            cache_type_v=rows[0].cache,
            spec_type="none",
            n_cpu_moe=setup.n_cpu_moe,
        )
        loaded = LoadedModel(path, config)
        self._bench = Bench(runner := loaded.driver.open_engine().runner)
        self._model, self._backend, self._repetitions = Model(loaded), runner.backend, setup.repetitions
        self._stage, self._budget = runner.plan.stages[-1], runner.budget
        self._is_split = len(runner.plan.stages) > 1
        self._rates: dict[Case, float] = {}

    def speed(self, case: Case) -> Outcome:
        with self._backend.in_use():
            result = self._bench.measure(case, self._repetitions)
        self._rates[case] = result.tokens_per_second
        if case.prompt or self._is_split:
            return outcome_of(result)
        if self._backend.is_cuda:
            return outcome_of(result) | {"remark": f"{result.bandwidth_share:.0%} of copy bandwidth"}
        from ringlet.backends.common.limits import read_bandwidth

        nbytes = step_bytes(self._stage, case)
        plain = read_bandwidth(self._backend.device.place, min(int(nbytes), MAX_READ_BYTES))
        share = nbytes * result.tokens_per_second / case.batch / plain
        return outcome_of(result) | {"remark": f"{share:.0%} of a plain read ({plain / 1e9:.0f} GB/s)"}

    def generate(self, case: Case) -> Outcome:
        """After a prompt of one token, so that its steps are the case's."""
        counts = []

        def reply() -> None:
            counts.append(len(self._model.generate([1], max_tokens=case.generate, **SAMPLING).tokens))

        _, *times = (seconds(self._backend, reply) for _ in range(1 + self._repetitions))
        result = Result.of(case, [count / time for count, time in zip(counts[1:], times, strict=True)])
        if case not in self._rates:
            self.speed(case)
        return outcome_of(result) | {
            "remark": f"{result.tokens_per_second / self._rates[case]:.0%} of {case.name}"
        }

    def memory(self, case: Case) -> Outcome:
        """It must come before the other rows. Weights count as the file's bytes."""
        self._model.generate(self._bench.random_tokens(case.prompt), max_tokens=4, **SAMPLING)
        if self._backend.is_cuda:
            import torch

            peak, held = (
                torch.cuda.max_memory_reserved(self._backend.device.place),
                (self._budget.pages, self._budget.slots),
            )
        else:  # only what the one sequence wrote is committed
            peak, held = _peak_resident_bytes(), (case.pages + 1, 1)
        usage = Usage.of(self._stage, *held, self._budget.prefill_tokens)
        states = usage.states if self._backend.is_cuda else self._stage.slot_bytes
        beyond = peak - self._stage.weight_bytes - usage.kv_cache - states
        return {"value": beyond / 1e9, "remark": f"{peak / 1e9:.2f} GB in all"}


def _peak_resident_bytes() -> int:
    if sys.platform == "linux":  # There `ru_maxrss` would start from the parent's peak.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def outcome_of(result: Result) -> Outcome:
    return {"value": result.tokens_per_second, "deviation": result.deviation}
