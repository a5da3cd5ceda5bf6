"""Rank 0 of the pipeline, which divides the layers and keeps a step in flight for each rank."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import accumulate, count, pairwise

from torch import Tensor

from ringlet.backends.base import Backend
from ringlet.backends.common.backend import place_of
from ringlet.config import EngineConfig
from ringlet.engine.core.scheduler import SchedulerOutput
from ringlet.engine.planning.budget import Budget, fit
from ringlet.engine.planning.placement import announce_budget
from ringlet.engine.planning.plan import Plan
from ringlet.errors import InputError, ModelError
from ringlet.llm.split.member import Member, for_split, own_backend, plan_of
from ringlet.llm.split.ring import Message, Ring
from ringlet.models import open_model
from ringlet.progress import note
from ringlet.weights import AdapterScales, WeightFile


def divide(depth: int, memories: Sequence[int], last: int = 1) -> list[int]:
    """Give each rank layers in proportion to its memory: at least one, and to the last rank `last`."""
    spare = depth - len(memories)
    if spare < 0:
        raise InputError(f"The model has {depth} layers; give --split no more than that.")
    if spare < last - 1:
        raise InputError(f"The last {last} layers share KV caches; give --split at most {depth - last + 1}.")
    shares = (before / max(sum(memories), 1) for before in accumulate(memories[:-1], initial=0))
    cuts = [min(round(spare * share), spare - last + 1) for share in shares]
    return [1 + stop - start for start, stop in pairwise([*cuts, spare])]


class Leader:
    """Rank 0's implementation of the engine's `PipelineGroup`."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self.size = ring, ring.size
        self._numbers, self._flight = count(), deque[tuple[int, SchedulerOutput]]()

    def open(
        self, model: str, lora: AdapterScales | None, config: EngineConfig
    ) -> tuple[Backend, EngineConfig]:
        """Record the model for each rank to open by itself. Return this rank's back end and options."""
        self._choice = {"model": model, "lora": lora, "arguments": config.arguments}
        config = for_split(config.arguments)
        backend = own_backend(config, 0, self.size)
        self._place = place_of(backend)
        return backend, config

    def on_break(self, call: Callable[[], object]) -> None:
        self._ring.on_break = call
        if self._ring.error:
            call()

    def place(self, file: WeightFile, backend: Backend, config: EngineConfig) -> tuple[Plan, Budget]:
        others = self._await(self._send("open", members=[], **self._choice)).body["members"]
        members = [*map(Member._make, others), Member.of(backend, file)]
        if len({member.file_bytes for member in members}) > 1:
            raise ModelError(f"The ranks have different files for {file.path}; give each the same one.")
        sharing = Counter(member.home for member in members)
        free = {member.home: member.free_bytes // sharing[member.home] for member in members}
        model = open_model(file, config.context)
        *layers, _ = divide(model.depth, [free[member.home] for member in members], model.last_stage_layers)
        plan = plan_of(file, backend, config, layers)
        plan.hardware = " + ".join(member.name for member in members)
        for stage, member in zip(plan.stages, members, strict=True):
            stage.free_bytes, stage.name = free[member.home], member.name
        budget = fit(plan, config.context, config.max_num_seqs)
        nccl = len(sharing) == self.size and all(member.has_own_memory for member in members)
        self._send("load", layers=layers, budget=asdict(budget), nccl=nccl)
        if nccl:
            self._ring.link_gpus(self._place)
        counts = " + ".join(str(len(stage.layers)) for stage in plan.stages)
        link = "NCCL" if nccl else "Gloo"
        note(f"{counts} layers on {self.size} ranks, joined by {link}. Speculative decoding is off.")
        announce_budget(plan, budget)
        return plan, budget

    def warm_up(self, host_states: int) -> None:
        self._send("warm_up", host_states=host_states)

    def wait(self) -> None:
        self._await(self._send("ping"))

    def pull(
        self, schedule: Callable[[int], SchedulerOutput | None]
    ) -> tuple[SchedulerOutput | None, Tensor | None]:
        while len(self._flight) < self.size and (step := schedule(self.size - len(self._flight))):
            fields = "decodes", "prefills", "copies_before", "copies_after"
            work = {name: getattr(step, name) for name in fields}
            self._flight.append((self._send("step", **work), step))
        if not self._flight:
            return None, None
        number, step = self._flight.popleft()
        return step, self._await(number).hidden

    def forget(self) -> None:
        self._flight.clear()

    def unload(self) -> None:
        self.forget()
        self._send("unload")

    def _send(self, kind: str, **body: object) -> int:
        self._ring.send({"kind": kind, "number": (number := next(self._numbers)), **body})
        return number

    def _await(self, number: int) -> Message:
        """Return message `number` once it has gone round the ring. Earlier ones are dropped."""
        while (message := self._ring.receive()).body["number"] != number:
            pass
        return message
